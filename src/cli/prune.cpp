// shardkeep prune: deletes the steps that a policy lets go.
#include <ranges>

#include "cli/commands.h"
#include "cli/output.h"
#include "cli/table.h"
#include "native/reader.h"
#include "store/retrying.h"
#include "tools/verify.h"

namespace shardkeep::cli {
namespace {

// Verifies the newest step before older ones are deleted. A job deletes steps for one that it has
// just written, but here the newest may have been damaged since.
void verify_newest(const std::shared_ptr<Store>& store, const std::string& run,
                   PruneOptions options, const IoOptions& io) {
  options.dry_run = true;
  const std::vector<RetentionDecision> decisions = prune_run(*store, run, options);
  const auto goes = [](const RetentionDecision& decision) {
    return !decision.stays && decision.step.committed;
  };
  if (std::ranges::none_of(decisions, goes)) return;
  for (const RetentionDecision& decision : std::views::reverse(decisions)) {
    const std::string& folder = decision.step.path;
    if (!decision.step.counts() || !decision.stays || decision.is_in_doubt) continue;
    const auto manifest = native::find_manifest(*store, folder);
    if (!manifest || !passes([&] { native::check_sizes(*store, folder, *manifest); })) continue;
    if (manifest->is_node_local()) return;  // The rest of it is on other machines.
    try {
      const Verdict verdict = shardkeep::verify(native::open_step(store, folder), io);
      if (!verdict.damage.empty()) throw Error(Fault::kDamaged, verdict.damage[0].message);
    } catch (const Error& error) {
      fail(error.fault(), "nothing is deleted, since step {} cannot take the others' place: {}",
           decision.step.step, error.what());
    }
    if (manifest->non_finite.empty()) return;
  }
}

}  // namespace

Status prune(const std::string& run, const PruneOptions& options, const Common& common) {
  const char* const going = options.dry_run ? "would delete" : "deleted";
  OrderedJson steps = OrderedJson::array();
  Table table({"folder", "action", "reason"});
  bool has_doubt = false;
  const auto store = retrying_store(common.store, Seconds(4));
  if (!options.dry_run) verify_newest(store, run, options, common.io);
  for (const auto& [step, stays, reason, is_in_doubt] : prune_run(*store, run, options)) {
    has_doubt = has_doubt || is_in_doubt;
    const std::string name = file_name_of(step.path);
    steps.push_back({{"step", step.step}, {"folder", name}, {"kept", stays}, {"reason", reason}});
    table.add({name, stays ? "kept" : going, reason});
  }
  if (common.json) {
    print_json({{"run", run}, {"dry_run", options.dry_run}, {"steps", std::move(steps)}});
  } else {
    fmt::print("run  {}\n", printable(run));
    table.print();
  }
  return has_doubt ? kTrouble : kSuccess;
}

}  // namespace shardkeep::cli
