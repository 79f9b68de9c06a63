#include "kernels/strided.h"

#include <array>
#include <cstring>

#include "kernels/cast.h"

namespace shardkeep {
namespace {

template <size_t Size>
void move_items(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
                int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + (i * to_stride), from + (i * from_stride), Size);
  }
}

void move_items(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
                int64_t count, int64_t size) {
  if (to_stride == size && from_stride == size) {
    std::memcpy(to, from, static_cast<size_t>(count * size));
  } else if (size == 1) {
    move_items<1>(to, to_stride, from, from_stride, count);
  } else if (size == 2) {
    move_items<2>(to, to_stride, from, from_stride, count);
  } else if (size == 4) {
    move_items<4>(to, to_stride, from, from_stride, count);
  } else if (size == 8) {
    move_items<8>(to, to_stride, from, from_stride, count);
  } else {
    move_items<16>(to, to_stride, from, from_stride, count);
  }
}

}  // namespace

Walk::Walk(const Dims& shape, const Dims& to_strides, DType to_dtype, const Dims& from_strides,
           DType from_dtype)
    : to_dtype_(to_dtype), from_dtype_(from_dtype) {
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] == 1) continue;
    if (!shape_.empty() && to_strides_.back() == to_strides[d] * shape[d] &&
        from_strides_.back() == from_strides[d] * shape[d]) {
      shape_.back() *= shape[d];
      to_strides_.back() = to_strides[d];
      from_strides_.back() = from_strides[d];
    } else {
      shape_.push_back(shape[d]);
      to_strides_.push_back(to_strides[d]);
      from_strides_.push_back(from_strides[d]);
    }
  }
  if (shape_.empty()) {
    shape_.push_back(1);
    to_strides_.push_back(size_of(to_dtype));
    from_strides_.push_back(size_of(from_dtype));
  }
}

Walk Walk::with_dense_target() const {
  return {shape_, dense_strides(shape_, to_item()), to_dtype_, from_strides_, from_dtype_};
}

bool Walk::repeats() const { return std::ranges::find(from_strides_, 0) != from_strides_.end(); }

bool Walk::is_plain() const {
  return shape_.size() == 1 && to_dtype_ == from_dtype_ && to_strides_[0] == from_item() &&
         from_strides_[0] == from_item();
}

bool Walk::transposes() const {
  if (shape_.size() < 2) return false;
  const size_t row = shape_.size() - 2;
  return std::abs(to_strides_[row]) < std::abs(to_strides_.back()) ||
         std::abs(from_strides_[row]) < std::abs(from_strides_.back());
}

int64_t Walk::offset_at(int64_t position, const Dims& strides) const {
  int64_t offset = 0;
  for (size_t d = shape_.size(); d-- > 1;) {
    offset += position % shape_[d] * strides[d];
    position /= shape_[d];
  }
  return offset + (position * strides[0]);
}

void Walk::copy_row(std::byte* to, const std::byte* from, int64_t count) const {
  const int64_t to_stride = to_strides_.back();
  const int64_t from_stride = from_strides_.back();
  const int64_t from_size = size_of(from_dtype_);
  if (to_dtype_ == from_dtype_) {
    move_items(to, to_stride, from, from_stride, count, from_size);
    return;
  }
  const int64_t to_size = size_of(to_dtype_);
  if (to_stride == to_size && from_stride == from_size) {
    cast(to, to_dtype_, from, from_dtype_, count);
    return;
  }
  constexpr int64_t kBatch = 256;
  std::array<std::byte, kBatch * sizeof(double)> gathered;
  std::array<std::byte, kBatch * sizeof(double)> converted;
  for (int64_t done = 0; done < count; done += kBatch) {
    const int64_t batch = std::min(kBatch, count - done);
    move_items(gathered.data(), from_size, from + (done * from_stride), from_stride, batch,
               from_size);
    cast(converted.data(), to_dtype_, gathered.data(), from_dtype_, batch);
    move_items(to + (done * to_stride), to_stride, converted.data(), to_size, batch, to_size);
  }
}

void Walk::copy_rows(std::byte* to, const std::byte* from, int64_t rows) const {
  constexpr int64_t kTileWidth = 32;
  const int64_t length = shape_.back();
  const int64_t to_row = to_strides_[shape_.size() - 2];
  const int64_t from_row = from_strides_[shape_.size() - 2];
  // In a transposition, neighbours in a row lie in different cache lines. Going through the rows in
  // narrow tiles uses the rest of each line while it is still cached.
  const int64_t width = transposes() ? kTileWidth : length;
  if (width != length && to_dtype_ == from_dtype_ && to_row == from_item() &&
      rows > kTileWidth / 4) {
    // Then it is the writes that go down the columns, and those cost more to scatter.
    for (int64_t row = 0; row < rows; row += kTileWidth) {
      for (int64_t column = 0; column < length; ++column) {
        move_items(to + (row * to_row) + (column * to_strides_.back()), to_row,
                   from + (row * from_row) + (column * from_strides_.back()), from_row,
                   std::min(kTileWidth, rows - row), from_item());
      }
    }
    return;
  }
  for (int64_t column = 0; column < length; column += width) {
    for (int64_t row = 0; row < rows; ++row) {
      copy_row(to + (row * to_row) + (column * to_strides_.back()),
               from + (row * from_row) + (column * from_strides_.back()),
               std::min(width, length - column));
    }
  }
}

void Walk::copy(std::byte* to, const std::byte* from, int64_t begin, int64_t end) const {
  if (begin >= end) return;
  if (shape_.size() == 1) {
    copy_row(to, from, end - begin);
    return;
  }
  const int64_t to_first = to_offset(begin);
  const int64_t from_first = from_offset(begin);
  const int64_t length = shape_.back();
  const int64_t height = shape_[shape_.size() - 2];
  for (int64_t at = begin; at < end;) {
    std::byte* to_at = to + (to_offset(at) - to_first);
    const std::byte* from_at = from + (from_offset(at) - from_first);
    if (at % length != 0 || end - at < length) {
      const int64_t count = std::min(length - (at % length), end - at);
      copy_row(to_at, from_at, count);
      at += count;
    } else {
      const int64_t rows = std::min((end - at) / length, height - (at / length % height));
      copy_rows(to_at, from_at, rows);
      at += rows * length;
    }
  }
}

}  // namespace shardkeep
