// Copies between two strided views, with a cast on the way if their dtypes differ.
#pragma once

#include <cstddef>

#include "tensor/dims.h"
#include "tensor/dtype.h"

namespace shardkeep {

// The elements of a shape in row-major order, and where each lies on both sides. Strides are in
// bytes. Dimensions of size 1 are dropped and adjacent ones merged, so there is at least one and
// a plain copy has just one.
class Walk {
 public:
  Walk(const Dims& shape, const Dims& to_strides, DType to_dtype, const Dims& from_strides,
       DType from_dtype);

  int64_t size() const { return volume(shape_); }
  int64_t from_item() const { return size_of(from_dtype_); }
  int64_t to_item() const { return size_of(to_dtype_); }
  const Dims& shape() const { return shape_; }
  const Dims& to_strides() const { return to_strides_; }
  // The same walk, but it puts the elements end to end.
  Walk with_dense_target() const;
  // Whether it reads an element more than once.
  bool repeats() const;
  // Whether it is one memcpy.
  bool is_plain() const;
  // Whether neighbours in a row lie further apart, on either side, than those in a column.
  bool transposes() const;
  // The offsets of the element at `position` from the first.
  int64_t to_offset(int64_t position) const { return offset_at(position, to_strides_); }
  int64_t from_offset(int64_t position) const { return offset_at(position, from_strides_); }

  // Copies the elements `begin` to `end`. Both pointers are to the element at `begin`.
  void copy(std::byte* to, const std::byte* from, int64_t begin, int64_t end) const;

 private:
  int64_t offset_at(int64_t position, const Dims& strides) const;
  void copy_row(std::byte* to, const std::byte* from, int64_t count) const;
  void copy_rows(std::byte* to, const std::byte* from, int64_t rows) const;

  Dims shape_;
  Dims to_strides_;
  Dims from_strides_;
  DType to_dtype_;
  DType from_dtype_;
};

}  // namespace shardkeep
