#include "commit/strategy.h"

#include "commit/node_local.h"
#include "commit/shared_folder.h"

namespace shardkeep {

std::unique_ptr<CommitStrategy> make_commit_strategy(const JobContext& job) {
  if (job.options.node_local) return std::make_unique<NodeLocalCommit>(job);
  return std::make_unique<SharedFolderCommit>(job);
}

}  // namespace shardkeep
