#include "guide/alternation.h"

#include "tensor/items.h"
#include "tensor/views.h"

namespace shardkeep {
namespace {

// One of `sections` that take turns along `dim`: index i of it is `i * sections + first` of all.
struct Turn {
  size_t dim;
  int64_t sections;
  int64_t first;

  int64_t among_all(int64_t index) const { return (index * sections) + first; }

  // The part of `box`, a box of all, that is this section's, in the section's own indices.
  Box within(Box box) const {
    const auto before = [&](int64_t end) { return (end + sections - 1 - first) / sections; };
    const int64_t end = before(box.offset[dim] + box.shape[dim]);
    box.offset[dim] = before(box.offset[dim]);
    box.shape[dim] = end - box.offset[dim];
    return box;
  }

  // The smallest box of all that holds `box`, a box of this section.
  Box around(Box box) const {
    box.offset[dim] = among_all(box.offset[dim]);
    box.shape[dim] = ((box.shape[dim] - 1) * sections) + 1;
    return box;
  }
};

Item section_of(const Item& item, const Turn& turn) {
  Spec spec = *item.spec;
  spec.shape[turn.dim] /= turn.sections;
  return tensor_item(std::move(spec), [=](const Box& wanted, const PieceVisitor& visit) {
    item.pieces(turn.around(wanted), [&](Piece piece) {
      const Box own = turn.within(piece.box);
      if (own.volume() == 0) return;
      const int64_t skipped = turn.among_all(own.offset[turn.dim]) - piece.box.offset[turn.dim];
      piece.offset += skipped * piece.strides[turn.dim];
      if (own.shape[turn.dim] > 1) piece.strides[turn.dim] *= turn.sections;
      piece.box = own;
      visit(piece);
    });
  });
}

// Visits each index of `section` that meets `wanted`, a box of all, as a piece of its own.
void visit_turns(const Item& section, const Turn& turn, const Box& wanted,
                 const PieceVisitor& visit) {
  const Box own = turn.within(wanted);
  if (own.volume() == 0) return;
  section.pieces(own, [&](const Piece& piece) {
    const auto common = intersect(piece.box, own);
    if (!common) return;
    Piece slice = piece;
    slice.box.shape[turn.dim] = 1;
    for (int64_t i = 0; i < common->shape[turn.dim]; ++i) {
      const int64_t index = common->offset[turn.dim] + i;
      slice.box.offset[turn.dim] = turn.among_all(index);
      slice.offset =
          piece.offset + ((index - piece.box.offset[turn.dim]) * piece.strides[turn.dim]);
      visit(slice);
    }
  });
}

}  // namespace

Item alternated(const Item& item, size_t dim, int64_t sections) {
  const int64_t size = item.spec->shape[dim] / sections;
  std::vector<Item> parts;
  parts.reserve(static_cast<size_t>(sections));
  for (int64_t i = 0; i < sections; ++i) parts.push_back(joined({{item, i * size, size}}, dim));
  return tensor_item(*item.spec, [=](const Box& wanted, const PieceVisitor& visit) {
    for (int64_t i = 0; i < sections; ++i)
      visit_turns(parts[static_cast<size_t>(i)], {dim, sections, i}, wanted, visit);
  });
}

Item separated(const Item& item, size_t dim, int64_t sections) {
  const int64_t size = item.spec->shape[dim] / sections;
  std::vector<Slab> slabs;
  slabs.reserve(static_cast<size_t>(sections));
  for (int64_t i = 0; i < sections; ++i)
    slabs.push_back({section_of(item, {dim, sections, i}), 0, size});
  return joined(slabs, dim);
}

}  // namespace shardkeep
