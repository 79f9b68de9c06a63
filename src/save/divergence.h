// Finds out, beside training, whether the weights of a snapshot have NaN or Inf.
#pragma once

#include <set>

#include "engine/background.h"
#include "node/weights.h"
#include "save/planner.h"

namespace shardkeep {

// The names under which a state has its weights: those of its models, and "model".
std::set<std::string, std::less<>> model_names(const State& state);

// Where a rank's files have its weights, without buffers. In a state with no model, weights are
// recognized by their names.
std::vector<WeightRange> weight_ranges(const LocalSavePlan& local_plan, const State& state);

// Whether the check has found NaN or Inf in a complete snapshot of `attempt` among `slots`.
bool has_non_finite(const Slots& slots, const native::Attempt& attempt);

// Collective. `own` are this rank's slots of one snapshot. Returns nothing if no rank has found NaN
// or Inf, and otherwise the name of such a weight, which is empty if no rank knows one.
std::optional<std::string> find_non_finite_weight(Group& group, const std::vector<SlotView>& own,
                                                  const Phase& phase);

// The check of a rank's last snapshot.
class DivergenceCheck {
 public:
  // It begins after the jobs that `background` has, one of which may be the rest of the copy.
  void start(Background& background, const SlotView& snapshot);
  // Once the copy has ended. Helps with what is left, which is nothing after a step of training.
  // Returns whether one had been started.
  bool finish(int threads);

 private:
  std::shared_ptr<WeightScan> scan_;
  std::future<void> done_;
};

}  // namespace shardkeep
