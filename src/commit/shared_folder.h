// The commit to a folder that all ranks see. The agents make it through storage alone.
#pragma once

#include "commit/strategy.h"

namespace shardkeep {

class SharedFolderCommit final : public CommitStrategy {
 public:
  explicit SharedFolderCommit(const JobContext& job) : job_(job) {}

  bool spreads_steps() const override { return false; }
  bool agents_commit() const override { return true; }
  void check_folder(const native::Attempt& attempt, const Phase& phase) override;
  void await_same_view(const Phase& phase) override;
  void end_generation(RunLock& lock, uint64_t job) override { lock.end(job); }
  bool commit_sealed(const SaveAttempt& target, const Phase& phase) override;

 private:
  const JobContext& job_;
};

}  // namespace shardkeep
