// Finds the step that a job goes on from, loads it, and puts the run in order around it.
#pragma once

#include <deque>

#include "load/load.h"
#include "recovery/choice.h"
#include "recovery/continuity.h"
#include "recovery/crash_recovery.h"
#include "recovery/step_cache.h"

namespace shardkeep {

struct Restored {
  Loaded loaded;
  std::string source;  // "memory", "storage", or "memory and storage".
  bool is_finite = true;
};

struct RestoreOptions {
  bool strict = true;
  std::optional<int64_t> step;  // To roll back to.
};

// One call of `restore`. The arguments must outlive it.
class Restorer {
 public:
  Restorer(const JobContext& job, const CommitStrategy& commit, RunLease& lease,
           SnapshotTracker& tracker, SnapshotPersister& persister, CrashRecovery& recovery,
           StepCache& steps, Continuity& continuity, const RestoreOptions& options,
           const Phase& phase)
      : job_(job),
        commit_(commit),
        lease_(lease),
        tracker_(tracker),
        persister_(persister),
        recovery_(recovery),
        steps_(steps),
        continuity_(continuity),
        options_(options),
        phase_(phase),
        wanted_{options.step} {}

  // Collective. None of the job's own saves may be in flight. On a new run it returns nothing, and
  // the state is untouched.
  std::optional<Restored> run(const Receiver& receiver);

 private:
  void prepare(bool is_first_try);
  std::optional<Candidate> choose();
  void keep_in_memory(const Candidate& candidate);
  Checkpoint open(const Candidate& candidate, const SnapshotLocator& locator) const;
  std::optional<Restored> try_load(const Candidate& candidate, const Receiver& receiver);
  void note_damage(const Candidate& candidate, const Error& error);
  std::vector<std::string> all_damage() const;
  void start_new_run();
  void finish(const Candidate& candidate, const Restored& restored);
  bool is_persisted(const Candidate& candidate) const;
  void rewrite_from_memory(const Candidate& candidate);
  void roll_back(const Candidate& candidate);
  void supersede_non_finite(const Candidate& candidate);
  void check_not_tainted(const Loaded& loaded);
  void end_takeover(int64_t step, bool release_slots);

  const JobContext& job_;
  const CommitStrategy& commit_;
  RunLease& lease_;
  SnapshotTracker& tracker_;
  SnapshotPersister& persister_;
  CrashRecovery& recovery_;
  StepCache& steps_;
  Continuity& continuity_;
  const RestoreOptions& options_;
  const Phase& phase_;
  RestoreTarget wanted_;
  std::deque<Checkpoint> opened_;    // Each that has been tried. Retention leaves them alone.
  std::vector<std::string> damage_;  // What the loads have found.
};

}  // namespace shardkeep
