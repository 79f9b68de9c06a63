// Bounds on what a file may claim, far above real use. docs/foreign.md lists them.
#pragma once

#include "base/numbers.h"

namespace shardkeep {

constexpr int64_t kMostRanks = int64_t{1} << 22U;
constexpr int64_t kLongestName = 4 * kKiB;
constexpr int64_t kLargestJsonFile = 100'000'000;  // As safetensors has it for its header.

constexpr int64_t kMostZipMembers = int64_t{1} << 22U;
constexpr int64_t kLargestZipDirectory = 512 * kMiB;

constexpr int64_t kLargestPickle = kGiB;             // Without its large strings and byte strings.
constexpr int64_t kLargestPickledString = 2 * kGiB;  // Of those that are read into memory.
constexpr int64_t kMostPickleObjects = int64_t{1} << 25U;
constexpr int kDeepestNesting = 200;
// A part that a pickle refers to twice is listed twice, so a small file can stand for a vast one.
constexpr int64_t kMostExpansion = 256;
constexpr int64_t kLeastExpansionAllowed = 64 * kMiB;
constexpr int64_t kLargestExpansion = 2 * kGiB;

}  // namespace shardkeep
