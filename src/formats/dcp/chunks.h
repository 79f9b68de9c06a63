// The check of a tensor's chunks that both kinds of DCP folder share.
#pragma once

#include <span>

#include "tensor/box.h"

namespace shardkeep::dcp {

// Fails unless `boxes` cover the tensor just once. `absent` are the ranks that have left no file.
void check_chunks(const std::string& folder, std::string_view key, const Dims& shape,
                  std::span<const Box> boxes, std::span<const int> absent);

}  // namespace shardkeep::dcp
