// Allocates a job's slots while it trains its first steps, so that its first save is as fast as
// any.
#pragma once

#include "save/planner.h"
#include "staging/slot_pool.h"

namespace shardkeep {

// Collective. `expected_state` gives the state as it will be saved, and is called only if some rank
// has no slot whose size it can go by. If that fails or turns out wrong, the first save allocates
// the slots instead. `pin` is that of the device of a state which has been restored, if any.
void preallocate_slots(Group& group, SlotPool& pool, Background& background,
                       const StateSource& expected_state, Device::Pinner pin, const Phase& phase);

}  // namespace shardkeep
