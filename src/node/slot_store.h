// Reads snapshots where they lie in memory, with the reader of checkpoints in storage.
#pragma once

#include "node/slot.h"

namespace shardkeep {

// How many bytes of a checkpoint have been read from where.
struct Traffic {
  std::atomic<int64_t> memory = 0;
  std::atomic<int64_t> storage = 0;
};

// The files of `slots`, which must stay complete while they are read, by name. All others are those
// of `storage`, if that is given.
std::shared_ptr<Files> files_in(const std::vector<SlotView>& slots, std::shared_ptr<Store> storage,
                                std::shared_ptr<Traffic> traffic);

// What persisting a complete slot would record.
native::RankRecord record_of(const SlotView& view);

enum class Verified : uint8_t { kAll, kSlot, kFrozenFiles };

// Checks every byte of `what`. Marks the slot, and fails, if it is damaged.
void verify_slot(const SlotView& view, const IoOptions& io, Verified what = Verified::kAll);

}  // namespace shardkeep
