#include "recovery/rank.h"

#include "base/text.h"
#include "job/setup.h"
#include "store/machine.h"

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

std::unique_ptr<Rank> make_rank(const std::shared_ptr<Store>& store, std::shared_ptr<Group> group,
                                CheckpointerOptions options) {
  const Retention& retention = options.policy.retention;
  const std::string phase =
      fmt::format("the start of a Checkpointer{}{}{}",
                  retention.has_rule() ? " (" + retention.text() + ")" : "",
                  options.node_local ? " (node_local=True)" : "",
                  options.replicas > 0 ? fmt::format(" (replicas={})", options.replicas) : "");
  const RetryScope attended(options.io.poll, options.log);
  run_collectively(*group, phase, [&] {
    retention.check();
    if (options.slots.value_or(1) < 1) fail(Fault::kInvalid, "slots must be at least 1");
    if (options.slots == 1 && options.replicas > 0)
      fail(Fault::kInvalid,
           "replicas= needs two slots, so that a whole step is left during a save");
    const auto retrying = retrying_store(store, options.policy.timeout);
    options.folder = retrying->canonical(options.folder);
    if (group->rank() == 0 || options.node_local) check_run_folder(*retrying, options.folder);
    options.mount = mount_point_of(options.folder);
  });
  check_coordinates(*group, phase, options.guide, options.coordinates);
  const std::string memory = identity_of_local(options.shared_memory);
  const Neighbours neighbours = share_cores(*group, phase, options.io, memory + options.folder);
  return std::make_unique<Rank>(store, std::move(group), std::move(options), neighbours, memory,
                                phase);
}

}  // namespace shardkeep
