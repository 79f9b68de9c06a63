// What a rename rule does to the tensors themselves: sections, groups and transposition.
#pragma once

#include "guide/rule.h"
#include "tensor/catalog.h"

namespace shardkeep {

enum class Direction : uint8_t { kForward, kBackward };

// Takes one item for each name on the side that `direction` starts from, and returns one for each
// name on the other side. Errors name no tensor and no rule.
std::vector<Item> regroup(const Rule& rule, Direction direction, std::vector<Item> items);

}  // namespace shardkeep
