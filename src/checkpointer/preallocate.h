// Sets up a job's slots while it trains its first steps, so that its first save is as fast as any.
#pragma once

#include "recovery/rank.h"
#include "save/planner.h"

namespace shardkeep {

// Collective. `expected_state` gives the state as it will be saved, and is called only if some rank
// has no slot to go by. If that fails or turns out wrong, the first save sets the slots up instead.
// `pin` is that of a state which has been restored, if any.
void reserve_slots(Rank& rank, const StateSource& expected_state, Device::Pinner pin,
                   const std::string& phase);

}  // namespace shardkeep
