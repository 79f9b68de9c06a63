// Turns a catalog into a nested state, laid out as PyTorch's own checkpoints are.
#pragma once

#include "export/conversion.h"
#include "formats/tree/naming.h"

namespace shardkeep::tree {

struct Nested {
  Node root;
  Provenance provenance;
};

// Whether to keep the powers of Adam's betas, which only Paddle keeps up to date.
enum class Powers : uint8_t { kDrop, kKeep };

// Optimizers become state_dicts by parameter name, and per-rank entries become dicts by rank.
Nested nest(const Conversion& conversion, Powers powers = Powers::kDrop);

}  // namespace shardkeep::tree
