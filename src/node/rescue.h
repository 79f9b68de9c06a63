// What a node does with the slots of a job that is in trouble, from what they say alone.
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

// Asks for the newest step that is whole on every rank to be persisted, and for the one before if
// its weights are not finite. Says how that stands.
// `views` are as `look_at` gives them. What failed before `retry_before` is asked for again.
Rescue rescue(const std::vector<SlotView>& views, Clock::time_point retry_before);

// Why the rescue has failed.
std::string newest_failure(const std::vector<SlotView>& views);

// A save that was asked to be persistent stays a regular step when it is tried again.
PersistFlags rescue_flags(const SlotStatus& status);

// Asks for the snapshots that another node has begun to rescue to be persisted here too.
void join_rescues(Store& store, const std::vector<SlotView>& views);

// The sights of each attempt, in the order of `views`.
std::vector<std::vector<SlotView>> by_attempt(const std::vector<SlotView>& views);

// Whether the sights of an attempt have all of its ranks on this node, whole.
bool is_whole_here(const std::vector<SlotView>& attempt);

}  // namespace shardkeep
