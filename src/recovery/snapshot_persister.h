// Takes a step that is only in memory to storage, while the job waits.
#pragma once

#include "recovery/run_lease.h"
#include "staging/snapshot_tracker.h"

namespace shardkeep {

// Why a snapshot is persisted. A rescue is marked as such, and gives way to a later commit.
enum class Purpose : uint8_t { kSave, kRescue };

// All calls are collective, and return once the step is committed.
class SnapshotPersister {
 public:
  // The arguments must outlive it.
  SnapshotPersister(const JobContext& job, CommitStrategy& commit, RunLease& lease, SlotPool& pool,
                    SnapshotTracker& tracker)
      : job_(job), commit_(commit), lease_(lease), pool_(pool), tracker_(tracker) {}

  // Persists an attempt, unless it is committed. The agents write it, or the ranks if it
  // `needs_replicas`.
  void persist(const SaveAttempt& target, bool needs_replicas, Purpose purpose, const Phase& phase);
  // The ranks write it from slots and replicas. They make it a new attempt of their job, since the
  // agent of a machine that is only cut off may still be writing the old one.
  void persist_by_ranks(const SaveAttempt& target, Purpose purpose, const Phase& phase);
  // Persists the job's newest snapshot, unless that has been asked for.
  void persist_newest(const Phase& phase);
  // Rescues the one before it. Does nothing if a rank's slot has been used again.
  void rescue_previous(const Phase& phase);

 private:
  void persist_by_agents(const SaveAttempt& target, bool rescue, const Phase& phase);
  std::vector<SlotView> distribute_slots(const SaveAttempt& target, const Phase& phase) const;
  bool is_overwritten(const SaveAttempt& target) const;

  const JobContext& job_;
  CommitStrategy& commit_;
  RunLease& lease_;
  SlotPool& pool_;
  SnapshotTracker& tracker_;
};

}  // namespace shardkeep
