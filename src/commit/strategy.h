// How a job's steps are committed. That depends on whether its ranks share one folder.
#pragma once

#include "job/context.h"
#include "staging/persist_future.h"

namespace shardkeep {

// What a run's folders hold, once they agree with each other.
struct Reconciled {
  std::map<int64_t, std::string> missing_files;  // In words, for committed steps that lack some.
  std::vector<native::Attempt> undecided;        // A machine that is away may have the rest.
  bool has_steps = false;
};

// Calls that take a phase are collective. The default bodies suit a shared folder, where the agents
// commit and leave the ranks nothing to do.
class CommitStrategy {
 public:
  virtual ~CommitStrategy() = default;

  // Whether a step's files may be spread over the folders of several machines, of which some may
  // not be in this job.
  virtual bool spreads_steps() const = 0;
  // Whether agents commit on their own. Otherwise they only seal, and a step is committed by a
  // later collective call of the ranks.
  virtual bool agents_commit() const = 0;

  // Fails unless the ranks' paths lead to the folders that the strategy counts on.
  virtual void check_folder(const native::Attempt& attempt, const Phase& phase) = 0;
  // Waits until every rank sees what the others have written to its folder.
  virtual void await_same_view(const Phase& phase) = 0;
  // Before a job takes a run over. Gives every folder the manifests and marks that any has.
  virtual Reconciled reconcile(const Generation& /*generation*/, const Phase& /*phase*/) {
    return {};
  }
  // For a job that closes cleanly.
  virtual void end_generation(RunLock& lock, uint64_t job) = 0;

  // Told of each persistent save.
  virtual void track(const std::shared_ptr<PersistFuture>& /*save*/) {}
  // Whether this rank has sealed a save. If all have, they call `start_commits`.
  virtual bool is_commit_due() const { return false; }
  // Whether a commit in the background has failed. `finish_commits` raises that.
  virtual bool has_failed() { return false; }
  // Commits the saves that all ranks have sealed, and applies retention, in the background.
  // Fails if the folders no longer have all of one.
  virtual void start_commits(const Generation& /*generation*/, const Phase& /*phase*/) {}
  // Does the same, waits for it, and raises its failure.
  virtual void finish_commits(const Generation& /*generation*/, const Phase& /*phase*/) {}
  // Commits one sealed attempt, which may be an earlier job's, and waits. Returns false if the
  // folders do not have all of it.
  virtual bool commit_sealed(const SaveAttempt& target, const Phase& phase) = 0;
};

// The one that the job's options ask for. `job` must outlive it.
std::unique_ptr<CommitStrategy> make_commit_strategy(const JobContext& job);

}  // namespace shardkeep
