// The commit to folders on each machine's own disk. No agent sees the other folders, so agents only
// seal their parts. The ranks then find out together what is complete, and each folder gets the
// manifest.
#pragma once

#include <deque>
#include <future>

#include "commit/strategy.h"
#include "commit/survey.h"

namespace shardkeep {

class NodeLocalCommit final : public CommitStrategy {
 public:
  explicit NodeLocalCommit(const JobContext& job) : job_(job) {}

  bool spreads_steps() const override { return true; }
  // A job on one machine has one folder, though an earlier job of its run may have had more.
  bool agents_commit() const override { return job_.domain.count == 1; }
  void check_folder(const native::Attempt& /*attempt*/, const Phase& /*phase*/) override {}
  void await_same_view(const Phase& /*phase*/) override {}
  Reconciled reconcile(const Generation& generation, const Phase& phase) override;
  // The generation's file stays, to outrank that of a machine which comes back.
  void end_generation(RunLock& /*lock*/, uint64_t /*job*/) override {}

  void track(const std::shared_ptr<PersistFuture>& save) override;
  bool is_commit_due() const override;
  bool has_failed() override;
  void start_commits(const Generation& generation, const Phase& phase) override;
  void finish_commits(const Generation& generation, const Phase& phase) override;
  bool commit_sealed(const SaveAttempt& target, const Phase& phase) override;

 private:
  std::vector<StepState> commit_steps(int64_t first, int64_t last, const Generation& generation,
                                      const Phase& phase);
  std::vector<int64_t> take_sealed(int64_t last, const Phase& phase);
  void await();

  const JobContext& job_;
  std::deque<std::shared_ptr<PersistFuture>> saves_;  // Not committed yet, oldest first.
  std::shared_future<std::string> work_;              // Gives the failure of retention, if any.
};

}  // namespace shardkeep
