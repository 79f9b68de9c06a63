// What the ranks settle once, before they write or read.
#pragma once

#include "comm/group.h"
#include "engine/io_options.h"
#include "guide/numbering.h"
#include "native/names.h"

namespace shardkeep {

// All of these are collective.

// Runs `check` on each rank, and gives all the same new attempt.
native::Attempt begin_job(Group& group, const std::string& phase,
                          const std::function<void()>& check);

// Turns an `io.threads` of 0 into this rank's share of the machine's cores. Returns what
// `find_neighbours` does.
Neighbours share_cores(Group& group, const std::string& phase, IoOptions& io,
                       std::string_view memory = {});

// Fails unless all ranks have the same guide, as only rank 0's is stored, and unless their
// coordinates have every pipeline stage and every expert-parallel rank.
void check_coordinates(Group& group, const std::string& phase, const std::string& guide,
                       const std::optional<Coordinates>& coordinates);

}  // namespace shardkeep
