// A digest that the host and a device can both take, each where the bytes are.
//
// Each row of Device::kDigestRow bytes gives the sum of its signed 32-bit words, each times a fixed
// random weight, modulo 2^64. A change in one word always shows. Any other is missed with a chance
// of at most 2^-33, and one that reaches the lowest bit of a word with a chance of 2^-63. The host
// takes a checksum of those sums, and of the bytes after the last row.
#pragma once

#include "tensor/device.h"

namespace shardkeep {

// One for each word of a row.
std::span<const uint64_t> digest_weights();

// One digest for each view, which follows from the bytes of its elements in row-major order. Of a
// view on `device`, only the sums and the bytes after the last row come to the host.
std::vector<uint64_t> digests_of(Device* device, std::span<const StridedView> views, int threads);

}  // namespace shardkeep
