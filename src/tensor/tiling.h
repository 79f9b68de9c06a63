// The check that boxes cover a tensor exactly once.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "tensor/box.h"

namespace shardkeep {

struct TilingFlaw {
  Dims index;                    // The first element that is not covered exactly once.
  std::vector<size_t> covering;  // The boxes that hold it: none for a gap, several for an overlap.
};

// Returns nothing if `boxes`, which lie within `shape`, tile it. Takes time linear in their number.
std::optional<TilingFlaw> find_tiling_flaw(const Dims& shape, std::span<const Box> boxes);

}  // namespace shardkeep
