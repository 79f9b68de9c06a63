// The life of a run, as one rank sees it: restore, then save without stopping.
#pragma once

#include "checkpointer/saved.h"
#include "recovery/restore.h"
#include "save/divergence.h"
#include "save/planner.h"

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
  // Without `close`, it leaves the slots as dying would.
  ~Checkpointer();
  Checkpointer(const Checkpointer&) = delete;
  Checkpointer& operator=(const Checkpointer&) = delete;

  // Loads the newest step that is complete, valid and finite. Nothing, and the state is untouched,
  // on a new run. With `expected_state`, which all ranks give or none, the slots are then set up in
  // the background.
  std::optional<Restored> restore(const Receiver& receiver, const RestoreOptions& options = {},
                                  const StateSource& expected_state = {});

  // Returns once the state is copied, or with `overlap` all but its steady tensors. First fails,
  // without saving, if an earlier save has failed and that has not been raised yet.
  Saved save(int64_t step, const StateSource& source, const SaveOptions& options);

  // Not collective. See Continuity::vouch_for.
  void vouch_for(std::optional<int64_t> step) { rank_->continuity.vouch_for(step); }

  // Whether the last save's weights have NaN or Inf, though the job has had finite ones.
  bool has_turned_non_finite();

  // Whether any rank gives true.
  bool agree_to_stop(bool asked);

  // Not collective, and for any thread. Waits for the commit of one save, and raises its failure.
  // In node-local folders it waits only until this rank's part is sealed.
  void wait(PersistFuture& future) const;
  // The same for any save. One to memory is waited for until it is copied.
  void wait(const Saved& saved) const;
  // Not collective, and for any thread. Waits until the state may change, and raises nothing.
  void await_snapshot() const;
  // Not collective. Waits until the slots that `restore` has asked for are set up.
  void await_slots();
  // Not collective. The same for every save so far, and for retention and replicas.
  void wait();

  // Persists the newest step if it is only in memory, waits, and frees the slots.
  void close();
  // Not collective: for a program that is failing. Leaves the slots to the agent, and waits until
  // this node has written the accepted saves, but for no other node. Failures go to the log.
  void abandon();

 private:
  void check_open() const;
  void prepare(int64_t step, const SaveOptions& options, SaveFlags& flags, Saved& saved);
  void catch_up(const SavePlanner::Result& agreed, const std::string& phase, Saved& saved);
  void check_layout(const SavePlanner::Result& agreed, int64_t step, const std::string& phase);
  bool admit(const SavePlanner::Result& agreed, int64_t step, SaveOptions& options,
             const std::string& phase);
  SaveAttempt next_target(int64_t step, const SaveOptions& options);
  void snapshot(const SavePlanner::Result& agreed, const SaveOptions& options,
                Clock::time_point start, Saved& saved);
  void end_background(bool keeps_reserving, const IoOptions& io);
  void end_overlap(const IoOptions& io);
  void drain();
  std::string history() const;
  void realign(const std::string& phase);
  void settle(const std::string& phase);
  bool has_diverged() const;
  void face_divergence(const std::string& phase);

  std::unique_ptr<Rank> rank_;
  bool closed_ = false;
  SavePlanner planner_;
  std::shared_ptr<const LocalSavePlan> checked_;  // The last layout that was found fit to be saved.
  std::vector<WeightRange> weights_;              // In that layout.
  DivergenceCheck divergence_;
  bool has_been_finite_ = false;
  std::optional<Rank::Newest> before_newest_;  // In case another rank turns out to lack the newest.
  std::optional<Error> snapshot_failure_;      // Of a save to memory, not yet raised on all ranks.
  std::optional<Saved> overlapped_;  // The last save, until the end of its copy has been seen.
  std::shared_ptr<PersistFuture>
      doomed_;  // Its copy has failed, which the agent may not have seen yet.
  mutable std::mutex mutex_;
  std::shared_ptr<Overlap> last_overlap_;  // With the mutex.
  Reporter reporter_;
};

}  // namespace shardkeep
