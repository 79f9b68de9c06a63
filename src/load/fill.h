// Fills the tensors of a matched state, and checks those that share memory.
#pragma once

#include "load/match.h"

namespace shardkeep {

// Fails if tensors that are tied in the state differ in the checkpoint. Changes nothing.
void check_twins(const Checkpoint& checkpoint, const State& state, const Match& match,
                 const IoOptions& io);

// For each tensor of the match, whether it may share memory with itself or another.
std::vector<bool> find_overlapping(const State& state, const Match& match);

// By a tensor of the match and one of its local regions: the part of it that is to be read, if not
// all.
using Portions = std::map<std::pair<size_t, const LocalRegion*>, Region>;

// Fails on damage, or if tensors overlap in memory and so could not all get their values.
void fill(const Sources& sources, const State& state, const Match& match, const IoOptions& io,
          const Portions& portions = {});

}  // namespace shardkeep
