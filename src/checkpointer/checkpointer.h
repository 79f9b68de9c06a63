// The life of a run, as one rank sees it: restore, then save without stopping.
#pragma once

#include "checkpointer/budget.h"
#include "checkpointer/snapshotter.h"
#include "recovery/restore.h"

namespace shardkeep {

// For one thread at a time. Calls are collective unless they say otherwise.
class Checkpointer {
 public:
  Checkpointer(const std::shared_ptr<Store>& store, std::shared_ptr<Group> group,
               CheckpointerOptions options);
  // For a program that may fork. A child does not destroy the Checkpointer: it has none of its
  // threads, and their handles may by then stand for the child's own.
  static std::shared_ptr<Checkpointer> open(const std::shared_ptr<Store>& store,
                                            std::shared_ptr<Group> group,
                                            CheckpointerOptions options);
  // Without `close`, it leaves the slots to the agent, as a crash would.
  ~Checkpointer();
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;

  // Loads the newest step that is complete, valid and finite. On a new run it returns nothing, and
  // the state is untouched. With `expected_state`, which all ranks give or none, it then fails if
  // that could not be saved, and preallocates the slots in the background.
  std::optional<Restored> restore(const Receiver& receiver, const RestoreOptions& options = {},
                                  const StateSource& expected_state = {});

  // Call it before each save. If it returns false, on all ranks, the save is to be skipped, as it
  // would exceed `max_overhead`. `request.is_urgent` is whether this rank has been asked to stop.
  bool is_due(Budget::Request request);
  // Not collective. See Budget::skip_in_silence.
  bool skip_in_silence() { return budget_.skip_in_silence(); }

  // Returns once the state is copied, or with `overlap` all but its deferrable tensors. It fails
  // without saving if an earlier save has failed, and that has not been raised yet.
  Saved save(int64_t step, const StateSource& source, const SaveOptions& options);

  // Not collective. See Continuity::vouch_for.
  void vouch_for(std::optional<int64_t> step) { continuity_.vouch_for(step); }

  // Whether the last save's weights have NaN or Inf, though the job has had finite ones.
  bool has_turned_non_finite();

  // Whether any rank gives true.
  bool agree_to_stop(bool asked);

  // Not collective, and for any thread. Waits for the commit of one save, and raises its failure.
  // In node-local folders it waits only until this rank's part is sealed, and for a save to memory
  // until it is copied.
  void wait(const Saved& saved) const;
  void wait(PersistFuture& future) const;
  // Not collective. The same for every save so far, and for retention and replicas.
  void wait();
  // Not collective, and for any thread. Waits until the state may change, and raises nothing.
  void await_snapshot() const { snapshotter_.await_copy(); }
  // Not collective. Waits until the slots that `restore` has asked for are preallocated.
  void await_slots() {
    pool_.end_preallocation(false, job_.options.io);
    pool_.await_pinning();
  }

  // Persists the newest step if it is only in memory, waits, and frees the slots.
  void close();
  // Not collective: for a program that is failing. Leaves the slots to the agent, and waits until
  // this node has written the accepted saves, but for no other node. Failures go to the log.
  void abandon();

 private:
  void check_open() const;
  SaveFlags prepare_save(int64_t step, const SaveOptions& options, Saved& saved);
  void attend_to_earlier_saves(const SavePlanner::Result& agreed, const Phase& phase, Saved& saved);
  bool admit(const SavePlanner::Result& agreed, int64_t step, SaveOptions& options,
             const Phase& phase);
  void check_layout(const SavePlanner::Result& agreed, int64_t step, const Phase& phase);
  SaveAttempt new_attempt(int64_t step, const SaveOptions& options);
  void drain();
  void drain_all_ranks(const Phase& phase);
  std::string fingerprint() const;
  void realign(const Phase& phase);
  std::vector<SlotView> newest_slots() const;
  bool has_diverged() const;
  void handle_divergence(const Phase& phase);
  void disown_slots();

  // Each part owns its state, and knows only parts that come before it.
  const std::shared_ptr<Group> group_;
  const JobContext job_;
  const std::unique_ptr<CommitStrategy> commit_ = make_commit_strategy(job_);
  RunLease lease_{job_, *commit_};
  SlotPool pool_;
  Replicator replicator_{job_};
  PendingSaves pending_{job_.options.log};
  SnapshotTracker tracker_{job_, pool_};
  SnapshotPersister persister_{job_, *commit_, lease_, pool_, tracker_};
  CrashRecovery recovery_{job_, *commit_, lease_, pool_, pending_, tracker_, persister_};
  StepCache steps_{job_};
  Continuity continuity_{job_};
  SavePlanner planner_;
  Reporter reporter_{job_};
  Budget budget_{job_};
  Snapshotter snapshotter_{job_, *commit_, pool_, replicator_, pending_, tracker_};

  std::shared_ptr<const LocalSavePlan> checked_plan_;  // The last that was found fit to be saved.
  bool is_closed_ = false;
};

}  // namespace shardkeep
