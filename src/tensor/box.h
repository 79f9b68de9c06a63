// Boxes of a tensor, and flat ranges of boxes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensor/dims.h"

namespace shardkeep {

// The elements from `offset` up to, but without, `offset + shape`. A 0-d box has one element.
struct Box {
  Dims offset;
  Dims shape;

  static Box whole(const Dims& shape) { return {Dims::filled(shape.size(), 0), shape}; }
  int64_t volume() const { return shardkeep::volume(shape); }
  int64_t end(size_t d) const { return offset[d] + shape[d]; }
  friend auto operator<=>(const Box&, const Box&) = default;
};

// The common elements of two boxes of one tensor; nothing if there are none.
std::optional<Box> intersect(const Box& a, const Box& b);

// Whether `box` is well formed and lies in a tensor of `shape`. Safe for any numbers.
bool lies_within(const Box& box, const Dims& shape);

// How many elements of `box` come before `index` in row-major order. `index` may be outside it.
int64_t count_before(const Box& box, const Dims& index);

// The index of the element at row-major `position` in `box`. A `position` equal to the volume gives
// an index past the box.
Dims index_at(const Box& box, int64_t position);

// "[0:4, 8:16]".
std::string to_string(const Box& box);

// The elements `begin` to `end` of a box, in row-major order: what ZeRO calls a flat range.
struct Region {
  Box box;
  int64_t begin = 0;
  int64_t end = 0;

  static Region of(const Box& box) { return {box, 0, box.volume()}; }
  int64_t size() const { return end - begin; }
  bool is_box() const { return begin == 0 && end == box.volume(); }
  friend auto operator<=>(const Region&, const Region&) = default;
};

// The region as at most 2n-1 boxes, in order. Each is itself a flat range of `region.box`, so
// their elements, laid end to end, are the region's.
std::vector<Box> boxes_of(const Region& region);

// Calls `visit` with each of those boxes, without allocating for a region that is one box.
template <typename Visit>
void for_each_box(const Region& region, const Visit& visit) {
  if (!region.is_box()) {
    for (const Box& box : boxes_of(region)) visit(box);
  } else if (region.size() > 0) {
    visit(region.box);
  }
}

}  // namespace shardkeep
