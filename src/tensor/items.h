// Makes single items, for the readers of formats whose tensors share no index.
#pragma once

#include "tensor/catalog.h"

namespace shardkeep {

// Visits at least the pieces that meet `wanted`. Thread-safe.
using PieceFinder = std::function<void(const Box& wanted, const PieceVisitor& visit)>;

Spec tensor_spec(DType dtype, Dims shape, std::string type = "");

// Pass the pieces' `boxes` if `finder` needs I/O, so that listing them needs none.
Item tensor_item(Spec spec, PieceFinder finder, std::vector<StoredBox> boxes = {});
// A tensor that lies in one place. Strides are in bytes.
Item tensor_item(Spec spec, uint32_t source, int64_t offset, Dims strides);
// A value or a container.
Item plain_item(Spec spec, std::string json);
Item value_item(std::string json);
Item container_item(std::string type);

// The same content, but no longer tied to any other item.
Item untied(const Item& item);

// The same tensor, which a conversion's --dtype leaves as it is.
Item keeping_dtype(const Item& item);

Item in_scope(const Item& item, Scope scope);

// The same tensor, as the master copy of one that a model had in `dtype`.
Item trained_in(const Item& item, DType dtype);

// Visits the pieces of a flat range whose elements lie `stride` bytes apart from `offset` on.
void visit_flat(const Region& region, uint32_t source, int64_t offset, int64_t stride,
                const PieceVisitor& visit);

// The smallest flat range of a tensor of `shape` that holds `box`, which is not empty.
Region flat_bounds(const Dims& shape, const Box& box);

}  // namespace shardkeep
