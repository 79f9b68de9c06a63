// Decides, from the slots alone, which snapshots of a dead or stopping job are to be persisted.
#pragma once

#include "node/slot.h"

namespace shardkeep {

// Marks the shared slots whose owners have gone, and ends any wait for a rank of this node that
// will never write. Returns how many there are.
size_t notice_orphans(const Slots& slots);

enum class Rescue : uint8_t {
  kSafe,  // Storage has all that is of use in these slots.
  kUnderWay,
  kFailed,
};

// Asks for the newest step that is complete on every rank to be persisted, and for the one before
// if its weights are not finite. Returns how far that has come. `views` are as `look_at` gives
// them. What failed before `retry_before` is asked for again.
Rescue rescue(const std::vector<SlotView>& views, Clock::time_point retry_before);

// Why the rescue has failed.
std::string newest_failure(const std::vector<SlotView>& views);

// A save that was asked to be persistent stays a regular step when it is tried again.
PersistFlags rescue_flags(const SlotStatus& status);

// Asks for the snapshots that another node has begun to rescue to be persisted here too.
void join_rescues(Store& store, const std::vector<SlotView>& views);

// The views of each attempt, in the order of `views`.
std::vector<std::vector<SlotView>> by_attempt(const std::vector<SlotView>& views);

// Whether each rank of this node has a complete snapshot among the views of one attempt.
bool is_complete_here(const std::vector<SlotView>& attempt);

}  // namespace shardkeep
