// Copies a rank's state into a slot.
#pragma once

#include "engine/capture.h"
#include "job/options.h"
#include "node/slot.h"
#include "save/planner.h"

namespace shardkeep {

// The state must outlive it. No copy can be cancelled, and one that fails leaves the slot torn.
class Snapshot {
 public:
  // `header` says whose it is, and is completed with what it holds.
  Snapshot(std::shared_ptr<const LocalSavePlan> local_plan, const State& state, SlotHeader header);

  int64_t step() const { return view_.header.target.step; }
  bool uses_device() const { return state_.device() != nullptr; }
  int64_t slot_size() const { return Slot::size_for(view_.header); }

  // Writes the header into an empty slot. With `flags` it is persisted once it is complete.
  const SlotView& begin(const std::shared_ptr<Slot>& slot, std::optional<PersistFlags> flags);
  // Copies all but the deferrable tensors, and returns whether any are left.
  bool copy_undeferrable(int threads);
  // Copies what is left, and fails if that is seen to have changed meanwhile. Afterwards the slot
  // is complete, and depends on nothing of the state.
  void finish(int threads, const Watch& watch = {});

 private:
  Capture& capture();
  void or_tear(const std::function<void()>& work) const;

  std::shared_ptr<const LocalSavePlan> local_plan_;
  const State& state_;
  std::string values_;
  SlotView view_;
  std::optional<Capture> capture_;
};

}  // namespace shardkeep
