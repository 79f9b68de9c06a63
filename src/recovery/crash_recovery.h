// What a job does with the snapshots that the one before it has left in memory.
#pragma once

#include "recovery/rank.h"
#include "staging/inventory.h"

namespace shardkeep {

// All calls are collective, apart from the const ones.
class CrashRecovery {
 public:
  // Claims the run, and takes the slots over. The arguments must outlive it.
  CrashRecovery(Rank& rank, const std::string& phase);

  const Generation& previous() const { return latest_.newest; }
  // Whether that is not this job's own.
  bool is_foreign() const { return foreign_; }
  // Newest first, without those that are spoiled.
  const std::vector<HeldAttempt>& memory() const { return memory_; }
  // The newest that the run admits and all ranks have; null if there is none.
  const HeldAttempt* newest_complete() const;
  // Snapshots that have failed their checksums while they were being rescued.
  const std::vector<std::string>& damage() const { return damage_; }
  void spoil(const native::Attempt& attempt);

  // Waits for what is being persisted. Then persists the newest attempt that can be completed, at
  // `step` if that is given; unless `always`, only if it cannot be restored from memory. Returns
  // the failure of that.
  std::optional<Error> settle(std::optional<int64_t> step, bool always);
  bool has_non_finite() const { return std::ranges::any_of(memory_, &HeldAttempt::is_non_finite); }
  // The same as `settle`, for the attempt before those that have NaN or Inf.
  std::optional<Error> settle_finite(bool always);
  // Begins the job's generation. What may still be restored or committed is inherited.
  void begin();
  // After that. What node-local folders lack, by step.
  const std::map<int64_t, std::string>& lacks() const { return lacks_; }
  // Whether attempts were inherited of which a machine that is away may have the rest. That keeps
  // them through a restore that fails, and has to end with one that does not.
  bool has_undecided() const { return has_undecided_; }
  // Has the agent persist an attempt of a dead job, unless it is doing so, and does not wait.
  void rescue(const native::Attempt& attempt);
  // Once the job has its step. Removes what the dead job's unfinished saves have left in storage.
  void finish() const;

 private:
  void look(const std::function<void()>& first = {});
  bool can_be_completed(const HeldAttempt& held);

  Rank& rank_;
  const std::string& phase_;
  LatestGeneration latest_;
  bool foreign_;
  std::vector<HeldAttempt> memory_;
  std::vector<native::Attempt> spoiled_;
  std::vector<std::string> damage_;
  std::map<int64_t, std::string> lacks_;
  bool has_undecided_ = false;
};

}  // namespace shardkeep
