// PyTorch's negative and conjugate views, whose files hold the values with other signs.
#pragma once

#include "formats/torch/archive.h"

namespace shardkeep::torch {

// Returns the values of `view`, computed when read; nothing for a dtype with no sign bit.
std::optional<Item> with_signs_applied(const View& view, Sources& sources);

}  // namespace shardkeep::torch
