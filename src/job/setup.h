// What the ranks find out about each other once, before they write or read.
#pragma once

#include "comm/collectives.h"
#include "engine/io_options.h"
#include "guide/numbering.h"
#include "native/names.h"

namespace shardkeep {

// Counts of the ranks that share something with this one, which is included.
struct Neighbours {
  int place = 0;     // This rank's number among those that share its memory.
  int count = 1;     // Those that share its memory.
  int on_cores = 1;  // Those that may run on the same cores.
  int in_quota = 1;  // Those that share the quota of its cgroup.
};

// All of these are collective.

// Runs `check` on each rank, and gives all the same new attempt.
native::Attempt begin_job(Group& group, const Phase& phase, const std::function<void()>& check);

// Turns an `io.threads` of 0 into this rank's share of the machine's cores. Ranks share their
// memory if they give the same `memory`.
Neighbours share_cores(Group& group, const Phase& phase, IoOptions& io,
                       std::string_view memory = {});

// Fails unless all ranks have the same guide, as only rank 0's is stored, and unless their
// coordinates have every pipeline stage and every expert-parallel rank.
void check_coordinates(Group& group, const Phase& phase, const std::string& guide,
                       const std::optional<Coordinates>& coordinates);

}  // namespace shardkeep
