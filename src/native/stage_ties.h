// Handles tied weights that pipeline stages have each stored under their own name.
#pragma once

#include "engine/source.h"
#include "guide/guide.h"
#include "tensor/catalog.h"

namespace shardkeep::native {

// Makes the tensors of each such tie the copies of one tensor. A save stores them apart if the
// stages cut them into different flat ranges, because it then cannot compare them.
void join_stage_ties(std::vector<Entry>& entries, const Guide& guide, const Sources& sources);

}  // namespace shardkeep::native
