// Joins a tensor from its shards, and cuts one shard from a tensor, under a split rule.
#pragma once

#include "guide/rule.h"
#include "tensor/catalog.h"

namespace shardkeep {

// Gives the one item that stands for several that should be equal.
using CopyChecker = std::function<Item(const std::vector<Item>& copies)>;

// `shards` are by rank, and have one dtype.
Item splice(const Rule& rule, std::vector<Item> shards, const CopyChecker& check);

Item shard_of(const Rule& rule, const Item& whole, int rank, int ranks);

}  // namespace shardkeep
