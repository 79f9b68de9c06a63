// Where a split rule puts each tensor-parallel rank's shard. Errors name no tensor and no rule.
#pragma once

#include "guide/rule.h"

namespace shardkeep {

// For each rank, the indices that it has of a dimension of `size`, in its own order. Two spans are
// either equal or apart, and together they cover the dimension.
std::vector<Spans> cut_by(const Rule& rule, int64_t size, int64_t ranks);

// Returns the size of the whole dimension, given the size of one rank's shard.
int64_t whole_size(const Rule& rule, int64_t local, int64_t ranks);

int64_t size_of(const Spans& spans);
int64_t gcd_of(const Dims& numbers);

// Divides `size` in proportion to `weights`. Fails unless that comes out even.
Dims in_proportion(int64_t size, const Dims& weights);

}  // namespace shardkeep
