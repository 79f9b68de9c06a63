// Binds guides, and the placing of a rank's state by one.
#include <nanobind/stl/map.h>

#include "binding/binding.h"
#include "formats/hf/config.h"
#include "guide/pads_and_ties.h"
#include "guide/place.h"
#include "guide/review.h"
#include "guide/translate.h"
#include "open/apply_guide.h"

namespace shardkeep::binding {
namespace {

using Axis = std::pair<int, int>;

void bind_texts(nb::module_& module) {
  nb::class_<GuideText>(module, "GuideText")
      .def(nb::init<std::string, std::string>())
      .def_ro("text", &GuideText::text)
      .def_ro("origin", &GuideText::origin);
  module.def("read_guide", [](const nb::bytes& name) {
    const GuideText found = read_guide(*posix_store(), path_from(name));
    static_cast<void>(Guide(found));  // Refuses a binary file before Python decodes it.
    // An `include` line keeps a built-in guide's rules apart from those that the user adds.
    return found.is_general ? GuideText{"include " + path_from(name), "the guide"} : found;
  });
  module.def("sizes_in", [](std::string_view json) { return sizes_in(json, "the config"); });
  module.def("read_sizes", [](const nb::bytes& path) {
    const hf::Config config(*posix_store(), {}, path_from(path));
    return sizes_in(config.text(), config.path());
  });
  nb::class_<GuideOptions>(module, "GuideOptions")
      .def(nb::init<>())
      .def_rw("copies", &GuideOptions::copies)
      .def(
          "__init__",
          [](GuideOptions* self, const GuideText& text, const Sizes& config, const Sizes& settings,
             bool reverse) { new (self) GuideOptions{text, "", config, settings, reverse}; },
          arg("guide"), nb::kw_only(), arg("config"), arg("settings"), arg("reverse"));
}

}  // namespace

void bind_guides(nb::module_& module) {
  bind_texts(module);
  nb::class_<Coordinates>(module, "Coordinates")
      .def(
          "__init__",
          [](Coordinates* self, Axis tp, Axis pp, Axis ep, const std::optional<Numbers>& layers,
             const std::optional<Numbers>& experts) {
            new (self) Coordinates{{tp.first, tp.second},
                                   {pp.first, pp.second},
                                   {ep.first, ep.second},
                                   layers,
                                   experts};
          },
          nb::kw_only(), arg("tp"), arg("pp"), arg("ep"), arg("layers").none(),
          arg("experts").none());
  nb::class_<Guide>(module, "Guide")
      .def("__init__",
           [](Guide* self, const GuideOptions& given) {
             new (self) Guide(given.guide.value_or(GuideText()), given.config, given.settings);
           })
      .def("renamed",
           [](const Guide& guide, const std::string& name, const Numbers& index) {
             const IndexedName found = renamed(guide, {name, Dims(index)});
             return std::pair(found.name, to_numbers(found.index));
           })
      .def("text", [](const Guide& guide) { return guide.text(); })
      .def(
          "place",
          [](const Guide& guide, const State& state, const Coordinates& where) {
            return place(state, guide, where);
          },
          WithoutGil())
      .def("complaints", [](const Guide& guide, const State& state) {
        std::vector<std::string> names = parameters_in(state);
        add_aliases(guide, names);  // A tied weight's second name may be on another stage.
        return std::pair(find_idle_rules(guide, names),
                         find_harmful_idle_rules(guide, Guide(), names));
      });
}

}  // namespace shardkeep::binding
