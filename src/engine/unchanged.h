// Tells whether live memory still has what an earlier copy of a file has, and copies nothing.
#pragma once

#include <map>

#include "engine/live_fill.h"

namespace shardkeep {

// Digests of a copy's bytes, by their range. They are worked out when they are first needed.
using KnownDigests = std::map<std::pair<int64_t, int64_t>, uint64_t>;

// `copy` has the size of `live`. The host's tensors are read once, for their blocks' checksums. A
// device's are digested there.
bool is_unchanged(const LiveFill& live, std::span<const std::byte> copy,
                  std::span<const uint64_t> checksums, KnownDigests& known, int threads);

}  // namespace shardkeep
