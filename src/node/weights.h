// The check of a snapshot's weights for NaN and Inf. Its result is kept in the slot, so the
// trainer, the agent and the next job share one check, whichever of them makes it.
#pragma once

#include "node/slot.h"

namespace shardkeep {

// Thread-safe. Any number of threads may share the work.
class WeightScan {
 public:
  explicit WeightScan(SlotView view);

  // Returns when nothing is left to begin. The slot has its finding once all calls have returned.
  // Does nothing unless the snapshot is complete.
  void work();
  // Helps with `threads`, including the caller's.
  void work(int threads);

 private:
  void note_non_finite(const WeightRange& chunk, const std::byte* file) const;

  SlotView view_;
  std::vector<WeightRange> chunks_;
  std::atomic<size_t> begun_ = 0;
  std::atomic<size_t> ended_ = 0;
};

// Makes the check, unless that has been done. The snapshot is complete.
Finding check_weights(const SlotView& view, int threads = 1);

// The name of a weight in the snapshot that has NaN or Inf; empty if no check has found one.
std::string non_finite_weight(const SlotView& view);

}  // namespace shardkeep
