// Compares two checkpoints by value, whatever their formats and layouts.
#pragma once

#include "catalog/checkpoint.h"
#include "engine/io_options.h"

namespace shardkeep {

struct Difference {
  enum class Cause : uint8_t { kOnlyInA, kOnlyInB, kKind, kShape, kDType, kValues };
  std::string name;
  Cause cause;
  std::string detail;
};

struct Comparison {
  int64_t compared = 0;  // Tensors and values that both have.
  std::vector<Difference> differences;
};

// Elements are compared by their bits: a NaN equals the same NaN, and 0 differs from -0. Ties,
// steps and layouts are no part of a value. `announce` is told how many bytes will be compared.
Comparison diff(const Checkpoint& first, const Checkpoint& second, const IoOptions& io,
                const std::function<void(int64_t)>& announce);

}  // namespace shardkeep
