// Finds NaN and Inf, in stored tensors and in memory.
#pragma once

#include "engine/scan.h"

namespace shardkeep {

struct NonFinite {
  int64_t nans = 0;
  int64_t infinities = 0;
  int64_t first = INT64_MAX;  // The row-major position of the first.
};

// Whether it is a real or a complex floating-point type.
bool may_be_non_finite(DType dtype);

// Whether any of the aligned elements in `bytes` is NaN or Inf. It runs at the speed of memory.
bool has_non_finite(DType dtype, std::span<const std::byte> bytes, bool spares_minus_infinity);

// One result for each of `tensors`, which are all of such types.
std::vector<NonFinite> find_non_finite(const Sources& sources, std::span<const Listed> tensors,
                                       const IoOptions& io);

}  // namespace shardkeep
