// Which ranks hold a flat group of experts, and the global names of its parameters.
#pragma once

#include "formats/deepspeed/model.h"

namespace shardkeep::deepspeed {

// The ranks that share one copy of a flat group, in the order of their partitions.
struct Holders {
  std::vector<size_t> ranks;
  std::vector<Shaped> parameters;
};

// The expert-parallel size of a group that the optimizer says is cut into `partitions`.
int64_t expert_parallel_size(const Model& model, const std::vector<Shaped>& group,
                             int64_t partitions);

// Returns the holders for each expert-parallel rank. With `data_first`, its ranks are neighbours.
std::vector<Holders> holders_of(const Model& model, const std::vector<Shaped>& group,
                                int64_t expert_ranks, bool data_first);

}  // namespace shardkeep::deepspeed
