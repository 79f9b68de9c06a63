// Who writes which replica: each is written once, and the bytes are spread over its holders.
#pragma once

#include <vector>

#include "plan/global_layout.h"

namespace shardkeep {

// The families that the cohorts fall into once every region has one writer. A replica is cut
// among its holders where that evens out their loads, but not into pieces under `least_piece`
// bytes.
std::vector<Family> assign_writers(const std::vector<ShardGroup>& shard_groups, int world_size,
                                   int64_t least_piece);

}  // namespace shardkeep
