#include "tensor/items.h"

namespace shardkeep {
namespace {

class OwnContent : public Content {
 public:
  OwnContent(Spec spec, PieceFinder finder, std::vector<StoredBox> boxes, std::string json)
      : spec_(std::move(spec)),
        finder_(std::move(finder)),
        boxes_(std::move(boxes)),
        json_(std::move(json)) {}

  static Item item(Spec spec, PieceFinder finder, std::vector<StoredBox> boxes, std::string json) {
    const auto content = std::make_shared<OwnContent>(std::move(spec), std::move(finder),
                                                      std::move(boxes), std::move(json));
    return {{content, &content->spec_}, content, 0};
  }

  void pieces(int64_t /*key*/, const Box& wanted, const PieceVisitor& visit) const override {
    if (finder_ && wanted.volume() > 0) finder_(wanted, visit);
  }
  void boxes(int64_t key, const Box& whole, const BoxVisitor& visit) const override {
    if (boxes_.empty()) Content::boxes(key, whole, visit);
    for (const StoredBox& box : boxes_) visit(box);
  }
  std::string json(int64_t /*key*/) const override { return json_; }

 private:
  Spec spec_;
  PieceFinder finder_;
  std::vector<StoredBox> boxes_;
  std::string json_;
};

}  // namespace

Spec tensor_spec(DType dtype, Dims shape, std::string type) {
  check_shape(shape);
  return {Kind::kTensor, Scope::kShared, dtype, std::move(shape), std::move(type)};
}

Item tensor_item(Spec spec, PieceFinder finder, std::vector<StoredBox> boxes) {
  return OwnContent::item(std::move(spec), std::move(finder), std::move(boxes), "null");
}

Item tensor_item(Spec spec, uint32_t source, int64_t offset, Dims strides) {
  Piece piece{Box::whole(spec.shape), source, offset, std::move(strides)};
  return tensor_item(std::move(spec),
                     [piece = std::move(piece)](const Box&, const auto& visit) { visit(piece); });
}

Item plain_item(Spec spec, std::string json) {
  return OwnContent::item(std::move(spec), {}, {}, std::move(json));
}

Item value_item(std::string json) { return plain_item({.kind = Kind::kValue}, std::move(json)); }

Item container_item(std::string type) {
  return plain_item({.kind = Kind::kContainer, .type = std::move(type)}, "null");
}

Item trained_in(const Item& item, DType dtype) {
  if (dtype == item.spec->dtype || !is_float(dtype) || !is_float(item.spec->dtype)) return item;
  const auto spec = std::make_shared<Spec>(*item.spec);
  spec->training_dtype = dtype;
  return {spec, item.content, item.key};
}

Item keeping_dtype(const Item& item) {
  const auto spec = std::make_shared<Spec>(*item.spec);
  spec->keeps_dtype = true;
  return {spec, item.content, item.key};
}

Item in_scope(const Item& item, Scope scope) {
  const auto spec = std::make_shared<Spec>(*item.spec);
  spec->scope = scope;
  return {spec, item.content, item.key};
}

Item untied(const Item& item) {
  if (item.spec->kind == Kind::kValue) return value_item(item.json());
  return tensor_item(*item.spec, [item](const Box& wanted, const PieceVisitor& visit) {
    item.pieces(wanted, visit);
  });
}

void visit_flat(const Region& region, uint32_t source, int64_t offset, int64_t stride,
                const PieceVisitor& visit) {
  for_each_box(region, [&](const Box& box) {
    visit({box, source, offset, dense_strides(box.shape, stride)});
    offset += box.volume() * stride;
  });
}

Region flat_bounds(const Dims& shape, const Box& box) {
  const Box whole = Box::whole(shape);
  return {whole, count_before(whole, box.offset),
          count_before(whole, index_at(box, box.volume() - 1)) + 1};
}

}  // namespace shardkeep
