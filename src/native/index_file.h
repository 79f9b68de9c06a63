// Reads and writes the index as JSON.
#pragma once

#include "plan/index.h"

namespace shardkeep::native {

std::string encode_index(const Index& index);

// The lowest version of the format that has all that this encoded index uses.
int version_needed_by(std::string_view index);

// Checks all that the reader relies on: bounds, order, and that every shared tensor is tiled.
// `path` is for messages.
Index decode_index(std::string_view text, int world_size, const std::string& path);

}  // namespace shardkeep::native
