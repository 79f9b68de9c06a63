// Takes a run over, and deals with the snapshots that the job before has left in memory.
#pragma once

#include "recovery/snapshot_persister.h"
#include "staging/inventory.h"
#include "staging/locator.h"
#include "staging/pending_saves.h"

namespace shardkeep {

// Calls that take a phase are collective. None of the job's own saves may be in flight.
class CrashRecovery {
 public:
  // The arguments must outlive it.
  CrashRecovery(const JobContext& job, CommitStrategy& commit, RunLease& lease, SlotPool& pool,
                PendingSaves& pending, SnapshotTracker& tracker, SnapshotPersister& persister)
      : job_(job),
        commit_(commit),
        lease_(lease),
        pool_(pool),
        pending_(pending),
        tracker_(tracker),
        persister_(persister) {}

  // The whole takeover, for a job that saves without restoring: it persists what is in memory.
  void take_over(const Phase& phase);

  // A restore makes it in steps, from `claim` to `finish`. This claims the run, adopts the slots,
  // and takes their inventory.
  void claim(const Phase& phase);
  const Generation& previous() const { return found_.latest.newest; }
  // Whether that generation is another job's, or the slots still hold what such a job has left.
  bool follows_other_job() const { return found_.is_other_job; }
  // The attempts in memory, newest first, without those that are damaged.
  const std::vector<HeldAttempt>& memory() const { return found_.memory; }
  // These are null if there is none. The newest complete one is one that the run admits.
  const HeldAttempt* find(const native::Attempt& attempt) const;
  const HeldAttempt* newest_complete() const;
  // Describes the snapshots that have failed their checksums during a rescue.
  const std::vector<std::string>& damage() const { return found_.damage; }
  void mark_damaged(const native::Attempt& attempt) { found_.damaged.push_back(attempt); }

  // Makes the newest attempt that can be completed, at `step` if that is given, fit for a restore:
  // waits for writes in progress, and persists it unless it can be read from memory. Returns the
  // failure of that.
  std::optional<Error> make_restorable(std::optional<int64_t> step, const Phase& phase);
  // Persists an attempt with NaN or Inf, if there is one, and makes the one before it restorable.
  // A failure of the first is only a warning.
  void step_back_from_non_finite(const Phase& phase);
  // For a job that will not go on from what is in memory. Fails unless that reaches storage.
  void persist_inheritance(const Phase& phase);
  // Has the agent persist an attempt of a dead job, unless it is doing so, and does not wait.
  void start_rescue(const native::Attempt& attempt, const Phase& phase);

  // Begins the job's generation, which inherits what may still be restored or committed.
  void begin_generation(const Phase& phase);
  // After that: by step, what node-local folders lack.
  const std::map<int64_t, std::string>& missing_files() const { return found_.missing_files; }
  // Whether attempts were inherited of which a machine that is away may have the rest. They are
  // kept through a restore that fails. One that succeeds has to begin a generation without them.
  bool has_undecided() const { return found_.has_undecided; }

  // Finds out where each rank can read the files of an attempt.
  SnapshotLocator locate(const native::Attempt& attempt, int64_t step, bool is_all_in_memory,
                         const Phase& phase) const;

  // Once the job has its step. Empties the other slots, or with `release_slots` frees them, and
  // removes what the dead job's unfinished saves have left in storage.
  void finish(bool release_slots);

 private:
  enum class Need : uint8_t { kRestorable, kInStorage };
  struct Findings {
    LatestGeneration latest;
    bool is_other_job = false;
    std::vector<HeldAttempt> memory;
    std::vector<native::Attempt> damaged;
    std::vector<std::string> damage;
    std::map<int64_t, std::string> missing_files;
    bool has_undecided = false;
  };

  void adopt_slots();
  void update_inventory(const Phase& phase, const std::function<void()>& first = {});
  bool can_be_completed(const HeldAttempt& held, const Phase& phase);
  std::optional<Error> flush(std::optional<int64_t> step, Need need, const Phase& phase);
  void flush_last_finite(Need need, const Phase& phase);

  const JobContext& job_;
  CommitStrategy& commit_;
  RunLease& lease_;
  SlotPool& pool_;
  PendingSaves& pending_;
  SnapshotTracker& tracker_;
  SnapshotPersister& persister_;
  Findings found_;  // Since the last `claim`.
};

// Raises the failure of a rescue, if there is one, with advice.
void require_rescued(const std::optional<Error>& failure);

// "4 ranks and keep=3", for the run's log.
std::string describe_job(const JobContext& job);

}  // namespace shardkeep
