// Binds an open checkpoint.
#include <nanobind/stl/map.h>

#include "binding/binding.h"
#include "catalog/attachments.h"
#include "catalog/reading.h"
#include "formats/hf/folder.h"
#include "formats/hf/record.h"
#include "formats/hf/small_files.h"
#include "load/live_model.h"
#include "load/load.h"
#include "open/formats.h"

namespace shardkeep::binding {
namespace {

// An item as one rank would get it.
struct Found {
  std::string name;
  Item item;
  std::string tied_to;
  bool loadable = true;  // False for per-rank state of a job of another size.
  bool by_rank = false;  // Whether ranks have stored copies of their own.
};

std::optional<Found> find(const Checkpoint& checkpoint, std::string_view name, int rank,
                          int world_size) {
  const Entry* entry = checkpoint.catalog.find(name);
  if (entry == nullptr) return std::nullopt;
  const auto item = item_for(checkpoint, *entry, rank, world_size);
  if (!item && world_size == checkpoint.world_size) return std::nullopt;
  return Found{entry->name, item.value_or(entry->item), entry->tied_to, item.has_value(),
               entry->of_rank != nullptr};
}

void read(const Checkpoint& checkpoint, const Found& found, const Numbers& offset,
          const Numbers& shape, uintptr_t address) {
  const Box box{Dims(offset), Dims(shape)};
  if (!lies_within(box, found.item.spec->shape)) fail(Fault::kInvalid, "the box is out of bounds");
  // NOLINTNEXTLINE(performance-no-int-to-ptr): numpy gives addresses as numbers.
  auto* to = reinterpret_cast<std::byte*>(address);
  const IoOptions io = python_io_options(default_threads(), std::nullopt);
  read_part(checkpoint, found.name, found.item, box, found.item.spec->dtype, to, io);
}

std::optional<nb::bytes> attachment(const Checkpoint& checkpoint, std::string_view name,
                                    const std::string& file) {
  const Entry* entry = checkpoint.catalog.find(name);
  if (entry == nullptr || !entry->attachments || !entry->attachments->contains(file))
    return std::nullopt;
  std::string bytes;
  {
    const nb::gil_scoped_release released;
    bytes = read_attachment(checkpoint.sources, file, entry->attachments->at(file));
  }
  return nb::bytes(bytes.data(), bytes.size());
}

nb::dict model_files(const Checkpoint& checkpoint, std::string_view name) {
  hf::SmallFiles files;
  const Entry* entry = checkpoint.catalog.find(name);
  if (const nb::gil_scoped_release released; checkpoint.model_files) {
    files = checkpoint.model_files();
  } else if (entry != nullptr && entry->attachments) {
    for (const auto& [file, item] : *entry->attachments) {
      if (file != hf::kRecordFile && file != hf::kMegatronSizesFile)
        files.emplace_back(file, read_attachment(checkpoint.sources, file, item));
    }
  }
  nb::dict found;
  for (const auto& [file, bytes] : files)
    found[nb::cast(file)] = nb::bytes(bytes.data(), bytes.size());
  return found;
}

bool are_equal(const Checkpoint& checkpoint, std::string_view a, std::string_view b) {
  const Entry* first = checkpoint.catalog.find(a);
  const Entry* second = checkpoint.catalog.find(b);
  if (first == nullptr || second == nullptr) return false;
  Sources sources = checkpoint.sources;
  return first->item.same_as(second->item) ||
         Deriver(sources).are_equal({first->item, second->item});
}

// A single file of such a folder is opened by the reader of its own format.
bool is_pretrained(const Checkpoint& checkpoint) {
  return !checkpoint.is_translated && !checkpoint.guide &&
         (checkpoint.format == "hf" || hf::naming_of(file_name_of(checkpoint.path)) != nullptr);
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  module.def("attachment_name", attachment_name);
  nb::class_<Translation>(module, "Translation")
      .def(nb::init<std::string, std::string, std::vector<std::string>>());
  nb::class_<LiveModel>(module, "LiveModel").def(nb::init<std::string, std::vector<std::string>>());
  nb::class_<Found>(module, "Found")
      .def_ro("name", &Found::name)
      .def_ro("tied_to", &Found::tied_to)
      .def_ro("loadable", &Found::loadable)
      .def_ro("by_rank", &Found::by_rank)
      .def_prop_ro("kind", [](const Found& f) { return f.item.spec->kind; })
      .def_prop_ro("type", [](const Found& f) { return f.item.spec->type; })
      .def_prop_ro("dtype", [](const Found& f) { return name_of(f.item.spec->dtype); })
      .def_prop_ro("shape", [](const Found& f) { return to_numbers(f.item.spec->shape); })
      .def("json", [](const Found& f) { return f.item.json(); }, WithoutGil());

  nb::class_<Checkpoint>(module, "Checkpoint")
      .def_ro("format", &Checkpoint::format)
      .def_ro("step", &Checkpoint::step)
      .def_ro("world_size", &Checkpoint::world_size)
      .def_prop_ro("path",
                   [](const Checkpoint& c) { return nb::bytes(c.path.data(), c.path.size()); })
      .def("names",
           [](const Checkpoint& checkpoint) {
             std::vector<std::string_view> names;
             for (const Entry& entry : checkpoint.catalog.entries()) names.push_back(entry.name);
             return names;
           })
      .def("items",
           [](const Checkpoint& checkpoint) {
             std::vector<Found> items;
             for (Listed& listed : list_items(checkpoint.catalog, checkpoint.world_size)) {
               items.push_back({std::move(listed.name), listed.item, listed.entry->tied_to});
             }
             return items;
           })
      .def("left_out",
           [](const Checkpoint& checkpoint) {
             nb::dict reasons;
             for (const LeftOut& out : checkpoint.left_out) reasons[nb::cast(out.name)] = out.why;
             return reasons;
           })
      .def_prop_ro("is_pretrained", is_pretrained)
      .def("attachment", attachment)
      .def("model_files", model_files)
      .def("are_equal", are_equal, WithoutGil())
      .def(
          "translated",
          [](const Checkpoint& checkpoint, const Translation& translation) {
            return Checkpoint(TranslatedView(checkpoint, {&translation, 1}).checkpoint());
          },
          WithoutGil())
      .def("find", find, arg("name"), arg("rank"), arg("world_size"))
      .def("read", read, arg("found"), nb::kw_only(), arg("offset"), arg("shape"), arg("address"),
           WithoutGil());

  module.def(
      "open",
      [](const nb::bytes& path, nb::handle client, const GuideOptions& guide_options) {
        const auto store = store_for(client);
        const std::string text = path_from(path);
        const nb::gil_scoped_release released;
        Checkpoint checkpoint = open_checkpoint(store, text, guide_options);
        for (const Note& note : checkpoint.notes) log_to_python(Level::kWarning, note.text);
        return checkpoint;
      },
      arg("path"), nb::kw_only(), arg("client").none(), arg("guide_options"));
}

}  // namespace shardkeep::binding
