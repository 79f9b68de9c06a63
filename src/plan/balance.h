// Chooses one writer for each replicated region, and spreads the bytes over the holders.
#pragma once

#include <vector>

#include "plan/global_layout.h"

namespace shardkeep {

// Returns the families that result. A replicated region is cut among its holders where that evens
// out their loads, but not into pieces under `least_piece` bytes.
std::vector<Family> assign_writers(const std::vector<ShardGroup>& shard_groups, int world_size,
                                   int64_t least_piece);

}  // namespace shardkeep
