#include "tensor/views.h"

#include <numeric>

#include "base/numbers.h"
#include "tensor/items.h"

namespace shardkeep {
namespace {

Spec spec_like(const Item& like, Dims shape) {
  check_shape(shape);
  Spec spec = *like.spec;
  spec.scope = Scope::kShared;
  spec.shape = std::move(shape);
  return spec;
}

// `box`, moved as far as it is from `from` to `to`.
Box moved(Box box, const Dims& from, const Dims& to) {
  for (size_t d = 0; d < from.size(); ++d) box.offset[d] += to[d] - from[d];
  return box;
}

class Rearranged : public Content {
 public:
  explicit Rearranged(Spec spec) : spec_(std::move(spec)) {}
  std::string json(int64_t /*key*/) const override { return "null"; }
  static Item item(const std::shared_ptr<const Rearranged>& content) {
    return {{content, &content->spec_}, content, 0};
  }

 private:
  Spec spec_;
};

class Patchwork : public Rearranged {
 public:
  Patchwork(Spec spec, std::vector<Patch> patches)
      : Rearranged(std::move(spec)), patches_(std::move(patches)) {}

  void pieces(int64_t /*key*/, const Box& wanted, const PieceVisitor& visit) const override {
    for (const Patch& patch : patches_) {
      const auto part = intersect({patch.to, patch.from.shape}, wanted);
      if (!part) continue;
      const Box inner = moved(*part, patch.to, patch.from.offset);
      patch.item.pieces(inner, [&](const Piece& piece) {
        const auto common = intersect(piece.box, patch.from);
        if (!common) return;
        visit({moved(*common, patch.from.offset, patch.to), piece.source,
               piece.offset + offset_of(common->offset, piece.box.offset, piece.strides),
               piece.strides});
      });
    }
  }

  void boxes(int64_t /*key*/, const Box& /*whole*/, const BoxVisitor& visit) const override {
    for (const Patch& patch : patches_) {
      patch.item.boxes([&](const StoredBox& stored) {
        if (const auto common = intersect(stored.box, patch.from))
          visit({moved(*common, patch.from.offset, patch.to), stored.source});
      });
    }
  }

 private:
  std::vector<Patch> patches_;
};

class Permuted : public Rearranged {
 public:
  Permuted(const Item& inner, const Dims& order)
      : Rearranged(spec_like(inner, pick(inner.spec->shape, order, 1))),
        inner_(inner),
        order_(order) {}

  void pieces(int64_t /*key*/, const Box& wanted, const PieceVisitor& visit) const override {
    Box inner = Box::whole(inner_.spec->shape);
    for (size_t d = 0; d < order_.size(); ++d) {
      if (order_[d] < 0) continue;
      inner.offset[static_cast<size_t>(order_[d])] = wanted.offset[d];
      inner.shape[static_cast<size_t>(order_[d])] = wanted.shape[d];
    }
    inner_.pieces(inner, [&](const Piece& piece) {
      visit({outer(piece.box), piece.source, piece.offset, pick(piece.strides, order_, 0)});
    });
  }

  void boxes(int64_t /*key*/, const Box& /*whole*/, const BoxVisitor& visit) const override {
    inner_.boxes([&](const StoredBox& stored) { visit({outer(stored.box), stored.source}); });
  }

 private:
  static Dims pick(const Dims& numbers, const Dims& order, int64_t otherwise) {
    Dims picked;
    for (const int64_t d : order)
      picked.push_back(d < 0 ? otherwise : numbers[static_cast<size_t>(d)]);
    return picked;
  }
  Box outer(const Box& box) const {
    return {pick(box.offset, order_, 0), pick(box.shape, order_, 1)};
  }

  Item inner_;
  Dims order_;
};

Dims counting(int64_t first, size_t count) {
  Dims numbers = Dims::filled(count, 0);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

// Visits the runs of `part`, a box of `piece`, that are flat ranges both of the tensor and of the
// file: the position of the first element, their number, their offset and their stride.
template <typename Visit>
void for_each_run(const Piece& piece, const Box& part, const Dims& shape, const Visit& visit) {
  Box heads = part;
  int64_t count = 1;
  int64_t stride = 0;
  for (size_t d = shape.size(); d-- > 0;) {
    if (count == 1) stride = piece.strides[d];
    if (part.shape[d] > 1 && piece.strides[d] != count * stride) break;
    count *= std::exchange(heads.shape[d], 1);
    if (part.shape[d] != shape[d]) break;
  }
  for (int64_t i = 0; i < heads.volume(); ++i) {
    const Dims index = index_at(heads, i);
    visit(count_before(Box::whole(shape), index), count,
          piece.offset + offset_of(index, piece.box.offset, piece.strides), stride);
  }
}

// The order for `permuted` that gives `to`, if that only adds and drops dimensions of size 1.
std::optional<Dims> squeezing_order(const Dims& from, const Dims& to) {
  Dims order;
  size_t at = 0;
  for (const int64_t size : to) {
    while (at < from.size() && from[at] == 1) ++at;
    if (size != 1 && (at == from.size() || from[at] != size)) return std::nullopt;
    order.push_back(size == 1 ? -1 : static_cast<int64_t>(at++));
  }
  return volume(to) > 0 ? std::optional(order) : std::nullopt;
}

}  // namespace

Item patchwork(const Item& like, Dims shape, std::vector<Patch> patches) {
  std::erase_if(patches, [](const Patch& patch) { return patch.from.volume() == 0; });
  return Rearranged::item(
      std::make_shared<Patchwork>(spec_like(like, std::move(shape)), std::move(patches)));
}

Item joined(const std::vector<Slab>& slabs, size_t dim) {
  Dims shape = slabs.at(0).item.spec->shape;
  if (slabs.size() == 1 && slabs[0].size == shape[dim]) return slabs[0].item;
  shape[dim] = 0;
  std::vector<Patch> patches;
  for (const auto& [item, begin, size] : slabs) {
    Patch patch{item, Box::whole(item.spec->shape), Dims::filled(shape.size(), 0)};
    patch.from.offset[dim] = begin;
    patch.from.shape[dim] = size;
    patch.to[dim] = shape[dim];
    shape[dim] = checked_add(shape[dim], size);
    patches.push_back(std::move(patch));
  }
  return patchwork(slabs[0].item, std::move(shape), std::move(patches));
}

Item stacked(const std::vector<Item>& items) {
  std::vector<Slab> slabs;
  slabs.reserve(items.size());
  for (const Item& item : items)
    slabs.push_back({permuted(item, counting(-1, item.spec->shape.size() + 1)), 0, 1});
  return joined(slabs, 0);
}

Item unstacked(const Item& item, int64_t index) {
  return permuted(joined({{item, index, 1}}, 0), counting(1, item.spec->shape.size() - 1));
}

Item permuted(const Item& item, const Dims& order) {
  return Rearranged::item(std::make_shared<Permuted>(item, order));
}

Item transposed(const Item& item) {
  const size_t count = item.spec->shape.size();
  if (count < 2) return item;
  Dims order = counting(0, count);
  std::swap(order[count - 2], order[count - 1]);
  return permuted(item, order);
}

Item reshaped(const Item& item, const Dims& shape) {
  if (item.spec->shape == shape) return item;
  if (const auto order = squeezing_order(item.spec->shape, shape)) return permuted(item, *order);
  return tensor_item(spec_like(item, shape), [=](const Box& wanted, const PieceVisitor& visit) {
    const Dims& inner = item.spec->shape;
    const Region bounds = flat_bounds(shape, wanted);
    for_each_box(Region{Box::whole(inner), bounds.begin, bounds.end}, [&](const Box& box) {
      item.pieces(box, [&](const Piece& piece) {
        const auto part = intersect(piece.box, box);
        if (!part) return;
        for_each_run(
            piece, *part, inner, [&](int64_t first, int64_t count, int64_t offset, int64_t stride) {
              visit_flat({bounds.box, first, first + count}, piece.source, offset, stride, visit);
            });
      });
    });
  });
}

}  // namespace shardkeep
