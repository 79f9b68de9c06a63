// Takes a rank's snapshots, and follows the work that goes on in the background after `save` has
// returned: an overlapped copy, the check for NaN, and the preallocation of slots.
#pragma once

#include "base/mutex.h"
#include "checkpointer/saved.h"
#include "commit/strategy.h"
#include "save/divergence.h"
#include "staging/pending_saves.h"
#include "staging/replicator.h"
#include "staging/snapshot_tracker.h"

namespace shardkeep {

// No call is collective, apart from `preallocate`.
class Snapshotter {
 public:
  // The arguments must outlive it.
  Snapshotter(const JobContext& job, CommitStrategy& commit, SlotPool& pool, Replicator& replicator,
              PendingSaves& pending, SnapshotTracker& tracker)
      : job_(job),
        commit_(commit),
        pool_(pool),
        replicator_(replicator),
        pending_(pending),
        tracker_(tracker) {}

  // Fails on all ranks if the state could not be saved. It then allocates the slots while the job
  // trains its first steps, so that its first save is as fast as any. `expected_state` gives the
  // state as it will be saved, and is called on a new run, or if some rank has no slot whose size
  // it can go by. If it turns out wrong, the first save allocates the slots instead.
  void prepare(const StateSource& expected_state, bool is_new_run, const Phase& phase);
  // For each new layout, before its first snapshot.
  void set_layout(const SavePlanner::Result& agreed);
  // Copies the state into a slot, and hands that to the agent and the replicator. `start` is when
  // the user called `save`. It fills in `saved`.
  void take(const SavePlanner::Result& agreed, const SaveAttempt& target,
            const SaveOptions& options, Clock::time_point start, Saved& saved);

  // Waits for an overlapped copy, and notes its failure. `io` may cancel the wait.
  void end_overlap(const IoOptions& io);
  // Ends the check for NaN. Returns whether one had been started.
  bool end_divergence_check() { return divergence_.finish(job_.options.io.threads); }
  // Ends all background work, so that this thread has the slots to itself. Preallocation is
  // completed if `needs_slots`, and otherwise cut short.
  void end_background(bool needs_slots, const IoOptions& io);
  // For any thread. Waits for an overlapped copy, and raises nothing.
  void await_copy() const;

  // Raises, once, the failure of a save to memory of which not all ranks have heard.
  void raise_failure();
  // Whether a persistent save's copy has failed. The agent may not have reported that yet.
  bool has_torn_save() const { return torn_ && !torn_->is_raised(); }
  // Whether either kind of failure is yet to be raised.
  bool has_failure() const { return failure_ || has_torn_save(); }

 private:
  void give_up(const SaveAttempt& target, bool persist, bool has_slot, std::string_view cause);

  const JobContext& job_;
  CommitStrategy& commit_;
  SlotPool& pool_;
  Replicator& replicator_;
  PendingSaves& pending_;
  SnapshotTracker& tracker_;
  std::vector<WeightRange> weights_;  // In the current layout.
  DivergenceCheck divergence_;
  std::optional<Error> failure_;
  std::optional<Saved> overlapped_;  // The last save, until the end of its copy has been seen.
  std::shared_ptr<PersistFuture> torn_;
  mutable Mutex mutex_;
  std::shared_ptr<Overlap> last_overlap_ SK_GUARDED_BY(mutex_);
  Background background_;  // Last, so that its jobs end before anything that they use.
};

}  // namespace shardkeep
