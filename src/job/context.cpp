#include "job/context.h"

#include "base/text.h"
#include "store/machine.h"
#include "store/retrying.h"

namespace shardkeep {
namespace {

void check_run_folder(Store& store, const std::string& folder) {
  const auto status = store.status(folder);
  if (status && status->is_dangling) {
    fail(Fault::kNotFound, "{} is a link to nothing; is its storage mounted?", quote(folder));
  }
  if (status && !status->is_folder) {
    fail(Fault::kInvalid, "{} is a file, and a run is a folder", quote(folder));
  }
  if (native::has_manifest(store, folder) && native::list_steps(store, folder).empty() &&
      !native::list_files(store, folder).empty()) {
    fail(Fault::kInvalid,
         "{} is one checkpoint, not a run. Give the Checkpointer the folder that holds the "
         "step-* folders, or read this one with sk.load",
         quote(folder));
  }
}

}  // namespace

Phase start_phase(const CheckpointerOptions& options) {
  const Retention& retention = options.policy.retention;
  const Best best = retention.best.value_or(Best{"", 0});
  return {fmt::format("start {} {} {} {} {} {} {}", retention.keep.value_or(0),
                      retention.keep_every.value_or(0), best.count, best.highest,
                      options.node_local, options.replicas, best.metric),
          fmt::format("the start of a Checkpointer{}{}{}",
                      retention.has_rule() ? " (" + retention.text() + ")" : "",
                      options.node_local ? " (node_local=True)" : "",
                      options.replicas > 0 ? fmt::format(" (replicas={})", options.replicas) : "")};
}

JobContext start_job(const std::shared_ptr<Store>& store, Group& group,
                     CheckpointerOptions options) {
  const Phase phase = start_phase(options);
  const auto retrying = retrying_store(store, options.policy.timeout);
  const RetryScope attended(options.io.poll, options.log);
  run_collectively(group, phase, [&] {
    options.policy.retention.check();
    if (options.slots.value_or(1) < 1) fail(Fault::kInvalid, "slots must be at least 1");
    if (options.slots == 1 && options.replicas > 0)
      fail(Fault::kInvalid,
           "replicas= needs two slots, so that a complete step is left during a save");
    options.folder = retrying->canonical(options.folder);
    if (group.rank() == 0 || options.node_local) check_run_folder(*retrying, options.folder);
    options.mount = mount_of(options.folder).point;
  });
  check_coordinates(group, phase, options.guide, options.coordinates);
  const Neighbours neighbours = share_cores(
      group, phase, options.io, identity_of_local(options.shared_memory) + options.folder);
  const StorageDomain domain =
      find_storage_domain(*retrying, options.folder, options.node_local, group, phase);
  return {retrying, group, std::move(options), neighbours, domain};
}

}  // namespace shardkeep
