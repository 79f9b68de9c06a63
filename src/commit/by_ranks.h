// A checkpoint that the ranks write and commit themselves, while the job waits, with no agent.
#pragma once

#include "job/context.h"
#include "run/persist.h"

namespace shardkeep {

struct RankCommit {
  std::string folder;
  native::Attempt attempt;
  Replace replace = Replace::kNo;
  std::vector<int> ranks;  // Those whose files this rank writes.
  // Writes those files, durably, and returns their receipts.
  std::function<std::vector<native::Manifest>()> write;
  std::function<void()> fence;  // See native::commit.
  // Called once for each folder, after the commit there.
  std::function<void(const native::Manifest&)> committed;
};

// Collective. Writes, gathers the receipts, and commits in each of the job's folders. If a write
// fails on any rank, all remove their files.
void write_and_commit(const JobContext& job, const RankCommit& commit, const Phase& phase);

}  // namespace shardkeep
