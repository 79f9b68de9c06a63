// Tensors made of other tensors by moving boxes. Nothing is read, and nothing is computed.
#pragma once

#include "tensor/catalog.h"

namespace shardkeep {

// The box `from` of `item`, with its first element at `to`.
struct Patch {
  Item item;
  Box from;
  Dims to;
};

// The patches must tile `shape`. The result has the dtype and other properties of `like`.
Item patchwork(const Item& like, Dims shape, std::vector<Patch> patches);

// `size` indices of one dimension of `item`, from `begin` on.
struct Slab {
  Item item;
  int64_t begin = 0;
  int64_t size = 0;
};

// Concatenates one or more slabs along `dim`. They must agree in all other dimensions.
Item joined(const std::vector<Slab>& slabs, size_t dim);

// Stacks items of one shape and dtype along a new first dimension.
Item stacked(const std::vector<Item>& items);
// Takes one index of the first dimension, and drops that dimension.
Item unstacked(const Item& item, int64_t index);

// Dimension d of the result is `order[d]` of `item`, or a new one of size 1 if that is negative.
// Dimensions that are left out must have size 1.
Item permuted(const Item& item, const Dims& order);

// Exchanges the last two dimensions. A tensor with fewer stays as it is.
Item transposed(const Item& item);

// Gives the same elements, in row-major order, another shape of equal volume.
Item reshaped(const Item& item, const Dims& shape);

}  // namespace shardkeep
