// Binds save, load and the sharing of an error. None holds the GIL, except to call back into
// Python.
#include "binding/callbacks.h"
#include "save/save.h"
#include "store/retrying.h"

namespace shardkeep::binding {

void bind_operations(nb::module_& module) {
  nb::class_<Loaded>(module, "Loaded")
      .def_ro("step", &Loaded::step)
      .def_ro("missing", &Loaded::missing)
      .def_ro("unused", &Loaded::unused);
  module.def(
      "run_collectively",
      [](const nb::object& ranks, nb::handle work, const std::string& tag, const std::string& phase,
         double timeout) {
        PythonGroup group(ranks, timeout);
        const nb::gil_scoped_release released;
        run_collectively(group, {tag, phase}, [&] { call_python(std::nullopt, [&] { work(); }); });
      },
      arg("group"), arg("work"), nb::kw_only(), arg("tag"), arg("phase"), arg("timeout"));
  module.def(
      "save",
      [](const nb::bytes& path, nb::handle client, const nb::object& ranks, nb::handle describe,
         bool overwrite, const std::string& guide, const std::optional<Coordinates>& coordinates,
         bool node_local, double timeout, int threads, int64_t max_memory) {
        PythonGroup group(ranks, timeout);
        const std::string text = path_from(path);
        const auto store = retrying_store(store_for(client), Seconds(timeout));
        const nb::gil_scoped_release released;
        const RetryScope attended(python_io_options(threads, max_memory).poll, log_to_python);
        save(store, text, group, source_from(describe), replace_if(overwrite),
             python_io_options(threads, max_memory), guide, coordinates, node_local);
      },
      arg("path"), nb::kw_only(), arg("client").none(), arg("group"), arg("describe"),
      arg("overwrite"), arg("guide"), arg("coordinates").none(), arg("node_local"), arg("timeout"),
      arg("threads"), arg("max_memory"));
  module.def(
      "load",
      [](const nb::bytes& path, nb::handle client, const nb::object& ranks, nb::handle request,
         nb::handle accept, bool strict, const std::vector<std::string>& only,
         const std::vector<std::pair<std::string, std::string>>& renames,
         const std::vector<std::string>& grow, GuideOptions guide_options,
         const std::optional<Coordinates>& coordinates, bool node_local, double timeout,
         int threads, int64_t max_memory) {
        PythonGroup group(ranks, timeout);
        const std::string text = path_from(path);
        const auto store = retrying_store(store_for(client), Seconds(timeout));
        Selection selection{only, {}};
        for (const auto& [from, to] : renames) selection.renames.push_back({from, to});
        if (coordinates) guide_options.target_naming = GuideOptions::kTrainer;
        const nb::gil_scoped_release released;
        const RetryScope attended(python_io_options(threads, max_memory).poll, log_to_python);
        return load(store, text, group, receiver_from(request, accept),
                    {strict, python_io_options(threads, max_memory), log_to_python, selection,
                     guide_options, coordinates, grow, node_local});
      },
      arg("path"), nb::kw_only(), arg("client").none(), arg("group"), arg("request"), arg("accept"),
      arg("strict"), arg("only"), arg("renames"), arg("grow"), arg("guide_options"),
      arg("coordinates").none(), arg("node_local"), arg("timeout"), arg("threads"),
      arg("max_memory"));
}

}  // namespace shardkeep::binding
