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
  module.def("together", [](const nb::object& ranks, const std::string& phase, double timeout,
                            nb::handle check) {
    PythonGroup group(ranks, timeout);
    const nb::gil_scoped_release released;
    run_collectively(group, phase, [&] { call_python(std::nullopt, [&] { check(); }); });
  });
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
      nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
      nb::arg(), nb::arg(), nb::arg(), nb::arg());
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
      nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
      nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
}

}  // namespace shardkeep::binding
