// Copies a rank's state into a slot.
#pragma once

#include "job/options.h"
#include "save/frozen_capture.h"
#include "save/planner.h"
#include "staging/slot_pool.h"

namespace shardkeep {

// The state must outlive it. No copy can be cancelled, and one that fails leaves the slot torn.
class Snapshot {
 public:
  // `header` says whose it is, and is completed with what it holds.
  Snapshot(std::shared_ptr<const LocalSavePlan> local_plan, const State& state, SlotHeader header);

  int64_t step() const { return view_.header.target.step; }
  bool uses_device() const { return state_.device() != nullptr; }

  // The seconds that `begin` has spent on waiting for storage, and on allocating.
  struct Delays {
    double wait = 0;
    double setup = 0;
  };
  // Takes a slot, and writes the header into it. With `flags` it is persisted once it is complete.
  // It `overlaps` if `copy_undeferrable` is to follow. `pool` must outlive the snapshot.
  const SlotView& begin(SlotPool& pool, std::optional<PersistFlags> flags, bool overlaps,
                        int threads, Delays& delays);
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
  std::list<FrozenCapture> frozen_;
};

}  // namespace shardkeep
