// Finds out whose master weights are, where an optimizer has stored them with no names.
#pragma once

#include "catalog/builder.h"

namespace shardkeep {

// Each weight is its master, rounded. So where only one has a master's values, that proves whose
// the master and its slots are. For each master: that weight, or null. All are floating-point.
std::vector<const Item*> identify(CheckpointBuilder& builder, const std::vector<Item>& masters,
                                  const std::vector<Item>& weights);

}  // namespace shardkeep
