// shardkeep prune: deletes the steps that a policy lets go.
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/table.h"
#include "store/retrying.h"

namespace shardkeep::cli {

Status prune(const std::string& run, const PruneOptions& options, const Common& common) {
  const char* const going = options.dry_run ? "would delete" : "deleted";
  OrderedJson steps = OrderedJson::array();
  Table table({"folder", "action", "reason"});
  bool has_doubt = false;
  const auto store = retrying_store(common.store, Seconds(4));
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
