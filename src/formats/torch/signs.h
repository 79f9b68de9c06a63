// PyTorch's negative and conjugate views, whose files hold the values with other signs.
#pragma once

#include "formats/torch/archive.h"

namespace shardkeep::torch {

// The values of `view`, computed when they are read. Nothing for a dtype that has no sign bit.
std::optional<Item> with_signs_applied(const View& view, Sources& sources);

}  // namespace shardkeep::torch
