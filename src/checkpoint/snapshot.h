// Copies a rank's state into a slot.
#pragma once

#include "checkpoint/agreement.h"
#include "checkpoint/options.h"
#include "engine/capture.h"
#include "node/slot.h"

namespace shardkeep {

// The state must outlive it. No copy can be cancelled, and one that fails leaves the slot torn.
class Snapshot {
 public:
  // `label` says whose it is, and is completed with what it holds.
  Snapshot(std::shared_ptr<const Blueprint> blueprint, const State& state, Label label);

  int64_t step() const { return sight_.label.target.step; }
  int64_t slot_size() const { return Slot::size_for(sight_.label); }

  // Labels an empty slot. With a `plea` it is persisted once it is whole.
  const Sight& begin(const std::shared_ptr<Slot>& slot, std::optional<Plea> plea);
  // Copies all but the steady tensors, and returns whether any are left.
  bool copy_unsteady(int threads);
  // Copies what is left, and fails if that is seen to have changed meanwhile. Afterwards the slot
  // is whole, and depends on nothing of the state.
  void finish(int threads, const Watch& watch = {});

 private:
  Capture& capture();
  void or_tear(const std::function<void()>& work) const;

  std::shared_ptr<const Blueprint> blueprint_;
  const State& state_;
  std::string values_;
  Sight sight_;
  std::optional<Capture> capture_;
};

}  // namespace shardkeep
