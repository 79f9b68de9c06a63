// Which snapshot in memory is the job's newest, and what has become of it. docs/architecture.md
// draws the states. Only the calls under "Transitions" change them.
#pragma once

#include "staging/slot_pool.h"

namespace shardkeep {

struct TrackedSnapshot {
  SaveAttempt target;
  bool is_requested = false;    // It is committed, or this job has asked for that.
  bool needs_replicas = false;  // A part of it is left only in a replica, which no agent persists.
  bool is_non_finite = false;   // All ranks know that its weights have NaN or Inf.
};

class SnapshotTracker {
 public:
  // It tells `pool` which slots to keep. The arguments must outlive it.
  SnapshotTracker(const JobContext& job, SlotPool& pool) : job_(job), pool_(pool) {}

  // The last snapshot that all ranks are taken to have. Its slots are not reused.
  const std::optional<TrackedSnapshot>& newest() const { return newest_; }
  // The one before, in case the newest turns out to be incomplete or not finite.
  const std::optional<TrackedSnapshot>& previous() const { return previous_; }
  // Whether the slots may have a dead job's last step, which no restore has dealt with yet.
  bool has_inheritance() const { return has_inheritance_; }
  // Whether the newest is not finite, though the job has had finite weights.
  bool has_turned_non_finite() const { return was_finite_ && newest_ && newest_->is_non_finite; }
  // The same on all ranks, unless a call was interrupted or a copy failed on some.
  std::string fingerprint() const;

  // Transitions of a save.
  void copy_begun();
  void copy_accepted(const SaveAttempt& target, bool persist);
  // An overlapped copy has failed after `copy_accepted`.
  void copy_failed() { set_newest(previous_); }
  void persist_requested(const native::Attempt& attempt);
  void found_non_finite();
  // Collective, when fingerprints differ. Goes back to a snapshot that all ranks have, if any.
  void realign(const Phase& phase);

  // Transitions of a restore.
  void restore_begun() { previous_.reset(); }
  void slots_adopted(bool are_of_dead_job) { has_inheritance_ = are_of_dead_job; }
  void chosen_in_memory(TrackedSnapshot snapshot) { set_newest(std::move(snapshot)); }
  // The job goes on from storage, or from nothing.
  void none_chosen() { set_newest(std::nullopt); }
  void takeover_finished() { has_inheritance_ = false; }
  void restore_finished(bool has_finite_weights) { was_finite_ = has_finite_weights; }

 private:
  void set_newest(std::optional<TrackedSnapshot> snapshot);

  const JobContext& job_;
  SlotPool& pool_;
  std::optional<TrackedSnapshot> newest_;
  std::optional<TrackedSnapshot> previous_;
  bool has_inheritance_ = false;
  bool was_finite_ = false;
};

}  // namespace shardkeep
