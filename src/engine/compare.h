// Compares stored tensors by value, in bounded memory, however each is cut.
#pragma once

#include <optional>

#include "engine/scan.h"

namespace shardkeep {

// A region of two tensors of one shape, whose dtypes are equal or both floating-point.
struct Pair {
  std::string_view name;
  Stored a;
  Stored b;
  Region region;
  // Both are cast to this; by default, to a dtype that holds either exactly.
  std::optional<DType> as;
};

struct Mismatch {
  int64_t count = 0;              // Of elements whose bits differ, after widening if the dtypes do.
  int64_t first = 0;              // The position of the first of them in the region's box.
  std::optional<double> largest;  // The largest absolute difference, for floating-point types.
  int64_t both_nan = 0;           // Among those that differ.
};

// One result for each pair. All `a` have the same sources, and so have all `b`.
std::vector<Mismatch> compare(std::span<const Pair> pairs, const IoOptions& io);

}  // namespace shardkeep
