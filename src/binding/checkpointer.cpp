// Binds the Checkpointer. No call holds the GIL, except to call back into Python.
#include "checkpointer/checkpointer.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>

#include "agent/agent.h"
#include "binding/callbacks.h"

namespace shardkeep::binding {
namespace {

using BestTuple = std::tuple<std::string, int64_t, bool>;

// Reads a figure that is None until the save is committed.
auto committed_figure(double PersistFuture::Result::* figure) {
  return [figure](const Saved& saved) {
    const auto result = saved.future ? saved.future->result() : std::nullopt;
    return result && !result->failure ? std::optional((*result).*figure) : std::nullopt;
  };
}

// Reads a figure, and adds the time for which training has since waited for an overlapped copy.
auto with_overlap(double Saved::* figure) {
  return [figure](const Saved& saved) {
    return saved.*figure + (saved.overlap ? saved.overlap->stall_seconds() : 0);
  };
}

// `changed` is None, or a callable that names a tensor which has changed. It keeps the state alive.
Watch watch_from(nb::handle changed) {
  const nb::gil_scoped_acquire gil;
  if (changed.is_none()) return {};
  return [held = share(nb::borrow(changed))] {
    return call_python(Fault::kInvalid,
                       [&] { return nb::cast<std::optional<std::string>>((*held)()); });
  };
}

void bind_results(nb::module_& module) {
  nb::class_<Restored>(module, "Restored")
      .def_prop_ro("step", [](const Restored& restored) { return restored.loaded.step; })
      .def_ro("source", &Restored::source);
  nb::class_<Saved>(module, "Saved")
      .def_static("of_skipped", [](int64_t step) { return Saved{.step = step, .skipped = true}; })
      .def_ro("step", &Saved::step)
      .def_ro("skipped", &Saved::skipped)
      .def_ro("stop", &Saved::stop)
      .def_ro("bytes", &Saved::bytes)
      .def_prop_ro("overlaps", [](const Saved& saved) { return saved.overlap != nullptr; })
      .def_prop_ro("stall_seconds", with_overlap(&Saved::stall_seconds))
      .def_ro("wait_seconds", &Saved::wait_seconds)
      .def_prop_ro("snapshot_seconds", with_overlap(&Saved::snapshot_seconds))
      .def_prop_ro("done",
                   [](const Saved& saved) {
                     return (!saved.overlap || saved.overlap->is_over()) &&
                            (!saved.future || saved.future->result());
                   })
      .def_prop_ro("persist_seconds", committed_figure(&PersistFuture::Result::persist_seconds))
      .def_prop_ro("commit_seconds", committed_figure(&PersistFuture::Result::commit_seconds));
}

std::shared_ptr<Checkpointer> construct(
    const nb::bytes& folder, nb::handle client, const nb::object& process_group,
    std::optional<int64_t> keep, std::optional<int64_t> keep_every,
    const std::optional<BestTuple>& best, double timeout, double linger, int threads,
    std::optional<int> slots, const nb::bytes& shared_memory, const std::vector<nb::bytes>& program,
    const nb::bytes& program_input, const std::string& guide,
    const std::optional<Coordinates>& coordinates, bool node_local, int replicas,
    int64_t write_rate, const std::optional<std::vector<std::string>>& fresh,
    const CopyChoices& copies, std::optional<double> max_overhead) {
  const auto group = std::make_shared<PythonGroup>(process_group, timeout);
  CheckpointerOptions options{path_from(folder),
                              {{keep, keep_every}, Seconds(timeout), Seconds(linger), write_rate}};
  if (best) options.policy.retention.best = Best{get<0>(*best), get<1>(*best), get<2>(*best)};
  options.io = python_io_options(threads, std::nullopt);
  options.shared_memory = path_from(shared_memory);
  options.slots = slots;
  options.max_overhead = max_overhead;
  Launcher launcher{{}, path_from(program_input)};
  for (const nb::bytes& word : program) launcher.command.push_back(path_from(word));
  options.start_agent = std::bind_front(start_agent, launcher);
  options.log = log_to_python;
  options.guide = guide;
  options.coordinates = coordinates;
  options.node_local = node_local;
  options.replicas = replicas;
  options.fresh.all = !fresh;
  if (fresh) options.fresh.keys = {fresh->begin(), fresh->end()};
  options.copies = copies;
  const auto store = store_for(client);
  const nb::gil_scoped_release released;
  if (const uint64_t access = store->access_digest()) {
    // The first save reports any fault of shared memory or of the agent.
    ignore_errors([&] { renew_agent(launcher, access, options.folder, options.shared_memory); });
  }
  return Checkpointer::open(store, group, std::move(options));
}

}  // namespace

void bind_checkpointer(nb::module_& module) {
  bind_results(module);
  nb::class_<Checkpointer>(module, "Checkpointer")
      .def(nb::new_(&construct), arg("folder"), nb::kw_only(), arg("client").none(), arg("group"),
           arg("keep").none(), arg("keep_every").none(), arg("best").none(), arg("timeout"),
           arg("linger"), arg("threads"), arg("slots").none(), arg("shared_memory"), arg("program"),
           arg("program_input"), arg("guide"), arg("coordinates").none(), arg("node_local"),
           arg("replicas"), arg("write_rate"), arg("fresh").none(), arg("copies"),
           arg("max_overhead").none())
      .def(
          "restore",
          [](Checkpointer& self, nb::handle request, nb::handle accept, nb::handle expected_state,
             bool strict, std::optional<int64_t> step) {
            return self.restore(receiver_from(request, accept), {strict, step},
                                source_from(expected_state));
          },
          nb::kw_only(), arg("request"), arg("accept"), arg("dry_run"), arg("strict"),
          arg("step").none(), WithoutGil())
      .def(
          "save",
          [](Checkpointer& self, int64_t step, nb::handle describe, bool persist, bool overwrite,
             bool skip_if_busy, bool stop, native::Metrics metrics, nb::handle changed) {
            return self.save(step, source_from(describe),
                             {persist, replace_if(overwrite), skip_if_busy, stop,
                              std::move(metrics), watch_from(changed)});
          },
          arg("step"), arg("describe"), nb::kw_only(), arg("persist"), arg("overwrite"),
          arg("skip_if_busy"), arg("stop"), arg("metrics"), arg("changed").none(), WithoutGil())
      .def(
          "is_due",
          [](Checkpointer& self, int64_t step, bool is_required, bool stop, bool may_stop,
             bool warns) {
            return self.is_due(
                {step, is_required, stop, may_stop, warns ? Level::kWarning : Level::kInfo});
          },
          arg("step"), nb::kw_only(), arg("is_required"), arg("stop"), arg("may_stop"),
          arg("warns"), WithoutGil())
      .def("skip_in_silence", &Checkpointer::skip_in_silence)
      .def("vouch_for", &Checkpointer::vouch_for, arg("step").none())
      .def("has_turned_non_finite", &Checkpointer::has_turned_non_finite, WithoutGil())
      .def("agree_to_stop", &Checkpointer::agree_to_stop, WithoutGil())
      .def(
          "wait_for", [](const Checkpointer& self, const Saved& saved) { self.wait(saved); },
          WithoutGil())
      .def("await_slots", &Checkpointer::await_slots, WithoutGil())
      .def("await_snapshot", &Checkpointer::await_snapshot, WithoutGil())
      .def(
          "wait", [](Checkpointer& self) { self.wait(); }, WithoutGil())
      .def("close", &Checkpointer::close, WithoutGil())
      .def("abandon", &Checkpointer::abandon, WithoutGil());
}

}  // namespace shardkeep::binding
