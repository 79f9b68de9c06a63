// Which steps a run has, so that a save can tell whether its step is allowed without asking
// storage.
#pragma once

#include <set>

#include "job/context.h"

namespace shardkeep {

// Calls that take a phase are collective.
class StepCache {
 public:
  // `job` must outlive it.
  explicit StepCache(const JobContext& job) : job_(job) {}

  // Whether `step` is known to be past all others. That is the usual case, and needs no `read`.
  bool is_ahead(int64_t step) const { return highest_ && step > *highest_; }
  void note(int64_t step) { highest_ = std::max(highest_.value_or(step), step); }
  void forget() { highest_.reset(); }
  int64_t highest() const { return highest_.value_or(-1); }

  // Lists the steps in storage.
  void read(const Phase& phase);
  // After `read`, with no save in flight: fails unless `step` may be saved.
  void check(int64_t step, Replace replace) const;
  // Quarantines a superseded step with that number, if there is one, so that a new one can be
  // saved.
  void make_way(int64_t step, const Phase& phase);

 private:
  const JobContext& job_;
  std::optional<int64_t> highest_;  // No step above this is in the run. Unset until known.
  std::set<int64_t> committed_;
  std::set<int64_t> superseded_;
};

}  // namespace shardkeep
