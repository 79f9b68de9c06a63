// Whether two copies of a tensor or a value differ by no more than rounding explains.
#pragma once

#include <span>
#include <string_view>

#include "tensor/dtype.h"

namespace shardkeep {

// The relative difference that counts as rounding: the last third of the dtype's bits. Zero for
// integers, and for floats of one byte.
double rounding_of(DType dtype);

// Compares two tensors of one dtype, a range at a time and in any order. Two elements may differ
// by `tolerance` times the larger. A sum that cancels keeps the error of its terms, so they may
// also differ by `tolerance` times the tensor's root mean square, or times 1 if that is less.
// Counts that are kept in floats must be equal.
class Closeness {
 public:
  Closeness(DType dtype, double tolerance) : dtype_(dtype), tolerance_(tolerance) {}

  // Both are dense, and have the same size.
  void add(std::span<const std::byte> a, std::span<const std::byte> b);
  bool is_close() const;

 private:
  DType dtype_;
  double tolerance_;
  double squares_ = 0;
  int64_t count_ = 0;
  double excess_ = 0;  // The largest difference that the size of its elements does not explain.
};

// Of two JSON texts. Their floats may differ by float32's rounding, as most come from tensors.
bool values_are_close(std::string_view a, std::string_view b);

}  // namespace shardkeep
