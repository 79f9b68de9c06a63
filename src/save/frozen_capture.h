// Gives a snapshot one file of frozen tensors: the copy that is there, or a new one if it differs.
#pragma once

#include "engine/capture.h"
#include "staging/frozen_pool.h"

namespace shardkeep {

class FrozenCapture {
 public:
  // The file is at `position` in the snapshot. `pool` must outlive it.
  FrozenCapture(size_t position, const native::DataRecord& record, LiveFill fill, Device* device,
                FrozenPool& pool);

  // Leaves the comparison and the copy until after the save, if the tensors allow that.
  void try_to_defer() { is_deferred_ = capture_.defer_all(); }
  bool is_deferred() const { return is_deferred_; }
  // After FrozenPool::begin. Does now whatever may fail for want of room, and returns the seconds
  // that it has spent on allocating.
  double prepare(int threads);
  // Makes the slot refer to a copy that has the live bytes. It does nothing the second time.
  void finish(const SlotView& view, int threads);
  // As Capture::find_changed.
  std::optional<uint32_t> find_changed() const { return capture_.find_changed(); }

 private:
  double choose(int threads);

  size_t position_;
  native::DataRecord record_;
  FrozenPool* pool_;
  Capture capture_;
  FrozenPool::Copy* copy_ = nullptr;
  bool is_deferred_ = false;
  bool is_filled_ = false;
  bool is_finished_ = false;
};

}  // namespace shardkeep
