// The CRC-32 of zip files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardkeep {

uint32_t crc32_of(std::span<const std::byte> bytes);

// Returns what bytes with this CRC add to the CRC of a longer range, in which `after` bytes follow
// them. The range's CRC is the XOR of its parts' shares, so they can be read in any order.
uint32_t crc32_share(uint32_t crc, int64_t after);

}  // namespace shardkeep
