#include "guide/rotary.h"

#include "base/error.h"
#include "base/numbers.h"
#include "tensor/items.h"

namespace shardkeep {

Item with_pair_order(const Item& item, size_t dim, int64_t head_size, PairOrder order) {
  const int64_t size = item.spec->shape[dim];
  if (head_size % 2 != 0 || size % head_size != 0)
    fail(Fault::kInvalid, "{} elements are not heads of {} with pairs in them", size, head_size);
  const auto new_index = [half = head_size / 2, head_size, order](int64_t index) {
    const int64_t within = index % head_size;
    return index - within +
           (order == PairOrder::kHalves ? (within / 2) + (within % 2 * half)
                                        : (within % half * 2) + (within / half));
  };
  // No two neighbours stay neighbours, so each index of `dim` is a piece of its own.
  return tensor_item(*item.spec, [=](const Box& wanted, const PieceVisitor& visit) {
    Box heads = wanted;
    heads.offset[dim] = round_down(wanted.offset[dim], head_size);
    heads.shape[dim] = round_up(wanted.end(dim), head_size) - heads.offset[dim];
    item.pieces(heads, [&](const Piece& piece) {
      const auto part = intersect(piece.box, heads);
      if (!part) return;
      Piece row = piece;
      row.box.shape[dim] = 1;
      for (int64_t index = part->offset[dim]; index < part->end(dim); ++index) {
        row.box.offset[dim] = new_index(index);
        row.offset = piece.offset + ((index - piece.box.offset[dim]) * piece.strides[dim]);
        if (intersect(row.box, wanted)) visit(row);
      }
    });
  });
}

}  // namespace shardkeep
