// The plan of a read: the boxes wanted, intersected with the pieces stored, in the files' order.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/strided.h"
#include "tensor/catalog.h"

namespace shardkeep {

// Memory for a box. `data` is its first element; strides are in bytes.
struct Destination {
  std::byte* data = nullptr;
  Dims strides;
  DType dtype = DType::kUInt8;

  static Destination dense(std::byte* data, const Dims& shape, DType dtype) {
    return {data, dense_strides(shape, size_of(dtype)), dtype};
  }
};

// Elements of one piece and where they go. The walk meets them in the order of the file.
struct Copy {
  std::string_view name;
  uint32_t source;
  int64_t begin;  // The bytes of the file in which they lie.
  int64_t end;
  std::byte* to;
  Walk walk;

  // How many of its elements start before `offset` in the file.
  int64_t count_before(int64_t offset) const;
  bool transposes() const { return walk.transposes(); }
};

// Appends the copies that fill `to` with `box` of `item`. `name` must outlive them.
void plan_copies(std::string_view name, const Item& item, const Box& box, const Destination& to,
                 std::vector<Copy>& copies);

// A range of one file, and the copies, by their start, that reach into it.
struct ReadTask {
  uint32_t source;
  int64_t begin;
  int64_t end;
  std::vector<const Copy*> copies;
};

// Merges the copies' ranges, widened to multiples of `unit` bytes, and cuts them into tasks at
// multiples of `task_bytes`, itself a multiple of `unit`. No byte is in two tasks.
std::vector<ReadTask> plan_reads(const std::vector<Copy>& copies, int64_t unit, int64_t task_bytes);

}  // namespace shardkeep
