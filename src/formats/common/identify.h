// Matches master weights to parameters, where an optimizer has stored them with no names.
#pragma once

#include "catalog/builder.h"

namespace shardkeep {

// Each weight is its master, rounded. So if exactly one weight has a master's values, the master
// and its optimizer state are that weight's. Returns that weight, or null, for each master. All
// tensors must be floating-point.
std::vector<const Item*> identify(CheckpointBuilder& builder, const std::vector<Item>& masters,
                                  const std::vector<Item>& weights);

}  // namespace shardkeep
