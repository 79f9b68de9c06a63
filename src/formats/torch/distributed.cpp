#include "formats/torch/distributed.h"

#include <numeric>

#include "catalog/limits.h"
#include "tensor/items.h"

namespace shardkeep::torch {
namespace {

using pickle::Object;
using pickle::Type;

// The state of an object with __slots__ is a pair of dicts.
const Object& attribute_in(const Object& state, std::string_view key) {
  return (state.type == Type::kTuple ? state.element(1) : state).at(key);
}

const Object& attribute_of(const Object& object, std::string_view key) {
  return attribute_in(object.part(Object::kState), key);
}

// PyTorch has moved these classes between modules.
bool is_distributed_class(std::string_view name, std::string_view last_part) {
  return name.starts_with("torch.distributed.") && name.substr(name.rfind('.') + 1) == last_part;
}

uint64_t digest_of(const View& view) {
  if (view.storage.crc == 0) return 0;
  uint64_t digest = mix(view.storage.crc, static_cast<uint64_t>(view.offset - view.storage.begin));
  for (const int64_t stride : view.strides) digest = mix(digest, static_cast<uint64_t>(stride));
  return digest;
}

// The size of an axis, which is a number, or a tuple of the axes that were flattened into it.
int64_t axis_size(const Object& size) {
  const Dims sizes = size.is_sequence() ? dims_of(size) : Dims{size.integer()};
  check_shape(sizes);
  return volume(sizes);
}

// From PyTorch 2.10 on, a mesh has a layout in place of a tensor of its ranks.
Dims shape_of_layout(const Object& layout) {
  Dims shape;
  if (const Object* axes = layout.find("axes")) {
    for (const Object* axis : axes->elements()) shape.push_back(axis_size(axis->at("shape")));
  } else if (const Object& sizes = layout.at("shape"); sizes.is_sequence()) {
    for (const Object* size : sizes.elements()) shape.push_back(axis_size(*size));
  } else {
    shape = {sizes.integer()};
  }
  check_shape(shape);
  return shape;
}

Placement placement_of(const Object& object, const Dims& shape) {
  const std::string_view name = object.class_name();
  if (is_distributed_class(name, "Replicate")) return {};
  const bool is_strided = is_distributed_class(name, "_StridedShard");
  if (!is_strided && !is_distributed_class(name, "Shard")) {
    fail(Fault::kInvalid,
         "it has a DTensor of shape {} with the placement {}, so no rank holds its values. "
         "Redistribute it to Shard or Replicate before saving it",
         to_string(shape), printable(name.substr(name.rfind('.') + 1)));
  }
  const int64_t count = std::ssize(shape);
  const int64_t dim = object.at("dim").integer(-count, count - 1);
  return {static_cast<int>(dim < 0 ? dim + count : dim),
          is_strided ? object.at("split_factor").integer(1) : 1};
}

// The order in which the axes cut a dimension may be another than the placements show.
void refuse_own_order(const Object& order, const Dims& shape) {
  if (order.is_none()) return;
  for (const Object* entry : order.elements()) {
    if (std::ranges::is_sorted(dims_of(entry->argument(1)))) continue;
    fail(Fault::kInvalid,
         "it has a DTensor of shape {} with a shard order of its own. Redistribute it before "
         "saving it",
         to_string(shape));
  }
}

void take_shard(LocalTensor& tensor, const View& view, const OnMesh& sharding, int position) {
  tensor.digest = digest_of(view);
  for (const LocalRegion& local :
       local_regions_of(sharding, tensor.spec.shape, position, view.shape, view.strides)) {
    tensor.pieces.push_back(
        {local.region.box, view.source, view.offset + local.offset, local.strides});
  }
}

// Takes an inner tensor that grows with the shard `box` of `whole`, as the scales of blocks do.
// Returns false if the ranks' do not add up to one tensor.
bool take_blocks(LocalTensor& tensor, const View& view, const Box& box, const Dims& whole) {
  Box own = Box::whole(view.shape);
  for (size_t d = 0; d < whole.size(); ++d) {
    if (box.shape[d] == whole[d]) continue;
    if (d > 0 && view.shape.size() != whole.size()) return false;
    const int64_t begin = checked_mul(box.offset[d], view.shape[d]);
    const int64_t size = checked_mul(whole[d], view.shape[d]);
    if (begin % box.shape[d] != 0 || size % box.shape[d] != 0) return false;
    own.offset[d] = begin / box.shape[d];
    tensor.spec.shape[d] = size / box.shape[d];
  }
  check_shape(tensor.spec.shape);
  tensor.digest = digest_of(view);
  tensor.pieces = {{own, view.source, view.offset, view.strides}};
  return true;
}

std::string cuts_json(const OnMesh& sharding) {
  std::string json;
  for (size_t axis = 0; axis < sharding.placements.size(); ++axis) {
    const Placement& cut = sharding.placements[axis];
    json += fmt::format("{}[{},{},{}]", axis > 0 ? "," : "", sharding.mesh_shape[axis], cut.dim,
                        cut.split_factor);
  }
  return "[" + json + "]";
}

}  // namespace

bool LocalTensor::is_whole() const {
  return volume(spec.shape) == 0 || (pieces.size() == 1 && pieces[0].box.shape == spec.shape);
}

LocalTensor LocalTensor::of(const View& view) {
  LocalTensor tensor{tensor_spec(view.dtype, view.shape, "torch"), {}, digest_of(view)};
  if (volume(view.shape) > 0)
    tensor.pieces.push_back({Box::whole(view.shape), view.source, view.offset, view.strides});
  return tensor;
}

std::optional<tree::Node> DistributedReader::read(const Object& object, const MakeNode& make) {
  if (!object.class_name().starts_with("torch._tensor._rebuild_from_type")) return std::nullopt;
  const std::string_view type = object.argument(1).text;
  const bool is_dtensor = is_distributed_class(type, "DTensor");
  if (!is_dtensor && !is_distributed_class(type, "ShardedTensor")) return std::nullopt;
  const Object& wrapper = object.argument(2);
  const auto dtype = dtype_of(wrapper.element(1));
  if (!dtype) {
    fail(Fault::kInvalid, "it has a distributed tensor of the unknown dtype {}",
         quote(wrapper.element(1).text));
  }
  LocalTensor tensor{tensor_spec(*dtype, dims_of(wrapper.element(2)), "torch")};
  if (is_dtensor) return read_dtensor(object.argument(3), std::move(tensor), make);
  read_sharded(object.argument(3), tensor);
  return make(std::move(tensor));
}

const DistributedReader::Mesh& DistributedReader::mesh_of(const Object& object) {
  if (const auto known = meshes_.find(&object); known != meshes_.end()) return known->second;
  const Object* layout = object.find("_layout");
  Mesh mesh;
  if (layout != nullptr) {
    mesh.shape = shape_of_layout(*layout);
  } else if (const auto grid = archive_.view(object.at("mesh"))) {
    mesh.shape = grid->shape;
  }
  // With a layout, these are the ranks of the root mesh, of which this one may be a slice.
  const Object& root = layout != nullptr ? object["_root_mesh"] : Object::none();
  const Object& ranks = object.at(layout != nullptr ? "_flatten_rank_map" : "_flatten_mesh_list");
  if (mesh.shape.empty() || volume(mesh.shape) == 0 ||
      volume(mesh.shape) > std::ssize(ranks.elements()))
    fail(Fault::kDamaged, "a mesh of shape {} lacks ranks", to_string(mesh.shape));
  for (const Object* rank : ranks.elements())
    least_ranks_ = std::max(least_ranks_, rank->integer(0, kMostRanks - 1) + 1);
  std::vector<int> positions(static_cast<size_t>(volume(mesh.shape)));
  std::iota(positions.begin(), positions.end(), 0);
  mesh.positions = std::move(positions);
  if (const Object& given = object["_coordinate_on_dim"]; !given.is_none()) {
    const Dims coordinate = dims_of(given);
    if (!lies_within({coordinate, Dims::filled(coordinate.size(), 1)}, mesh.shape))
      fail(Fault::kDamaged, "its rank is not within its mesh of shape {}", to_string(mesh.shape));
    mesh.own = static_cast<int>(count_before(Box::whole(mesh.shape), coordinate));
    if (root.is_none()) rank_ = ranks.element(static_cast<size_t>(mesh.own)).integer();
  }
  if (!root.is_none() && root["_root_mesh"].is_none()) mesh_of(root);
  return meshes_.emplace(&object, std::move(mesh)).first->second;
}

View DistributedReader::local_view(const Object& object, const Spec& spec) const {
  const auto view = archive_.view(object);
  if (!view || view->dtype != spec.dtype) {
    fail(Fault::kInvalid,
         "it has a distributed tensor of shape {} whose shard is not a plain tensor of {}, as a "
         "quantized model's may be",
         to_string(spec.shape), name_of(spec.dtype));
  }
  return *view;
}

tree::Node DistributedReader::read_dtensor(const Object& state, LocalTensor tensor,
                                           const MakeNode& make) {
  constexpr int64_t kMostSplits = int64_t{1} << 16U;
  const Dims& shape = tensor.spec.shape;
  const Object& spec = attribute_in(state, "_spec");
  const Mesh& mesh = mesh_of(spec.at("mesh"));
  OnMesh sharding{mesh.shape, mesh.positions, {}};
  Dims dims;
  int64_t splits = 1;
  for (const Object* object : spec.at("placements").elements()) {
    const Placement& placement = sharding.placements.emplace_back(placement_of(*object, shape));
    dims.push_back(placement.dim);
    splits = checked_mul(splits, placement.split_factor);
  }
  if (splits > kMostSplits) fail(Fault::kDamaged, "a DTensor is split into {} parts", splits);
  // PyTorch 2.10 derives an order from strided placements, which say the same.
  if (splits == 1) refuse_own_order(spec["shard_order"], shape);
  tensor.sharding = fmt::format("on a mesh of shape {} that cuts the dimensions {}",
                                to_string(mesh.shape), to_string(dims));
  if (mesh.own < 0) return make(std::move(tensor));
  const Object& local = attribute_in(state, "_local_tensor");
  if (const auto wrapper = archive_.view(local) ? std::nullopt : Wrapper::of(local))
    return read_subclass(*wrapper, tensor, sharding, mesh.own, make);
  take_shard(tensor, local_view(local, tensor.spec), sharding, mesh.own);
  return make(std::move(tensor));
}

tree::Node DistributedReader::read_subclass(const Wrapper& wrapper, const LocalTensor& outer,
                                            const OnMesh& sharding, int position,
                                            const MakeNode& make) {
  const Dims& whole = outer.spec.shape;
  const auto refuse = [&](std::string_view why) {
    fail(Fault::kInvalid,
         "it has a DTensor of shape {} whose shard is a {} that {}. Load it with PyTorch, and save "
         "it with Shardkeep",
         to_string(whole), printable(wrapper.class_name), why);
  };
  const std::vector<LocalRegion> regions =
      local_regions_of(sharding, whole, position, wrapper.shape, dense_strides(wrapper.shape, 1));
  if (regions.empty()) refuse("is empty");
  const auto read_inner = [&](const Wrapper::Attribute& inner) {
    const View view = archive_.view(*inner.second).value_or(View());
    if (view.storage.end == 0) refuse("holds more than plain tensors");
    if (wrapper.is_uncut(inner.first, view.shape, whole)) {
      LocalTensor tensor = LocalTensor::of(view);
      if (wrapper.shape != whole) tensor.spec.type = kUncutType;
      return make(std::move(tensor));
    }
    LocalTensor tensor{tensor_spec(view.dtype, view.shape, "torch shard"), {}, 0, outer.sharding};
    if (view.shape == wrapper.shape) {
      tensor.spec.shape = whole;
      take_shard(tensor, view, sharding, position);
    } else if (regions.size() > 1 || !take_blocks(tensor, view, regions[0].region.box, whole)) {
      refuse("does not end where its blocks do");
    }
    return make(std::move(tensor));
  };
  auto node = wrapper.node({whole, wrapper.shape == whole ? "[]" : cuts_json(sharding)}, read_inner,
                           [&](const Object& other) { return attributes_.node(other); });
  if (!node) refuse("holds more than plain tensors");
  return std::move(node).value_or(tree::Node());
}

// The state begins with the rank's shards, a list of all shards, and the process group.
void DistributedReader::read_sharded(const Object& state, LocalTensor& tensor) {
  const Object& group = state.element(2);
  const int64_t ranks = group.at("global_world_size").integer(1, kMostRanks);
  least_ranks_ = std::max(least_ranks_, ranks);
  rank_ = group.at("global_rank").integer();
  tensor.sharding = fmt::format("as a ShardedTensor of {}", count_of(ranks, "rank"));
  const Object::Items shards = state.element(0).elements();
  for (const Object* shard : shards) {
    const View view = local_view(attribute_of(*shard, "tensor"), tensor.spec);
    if (volume(view.shape) == 0) continue;
    const Box box{dims_of(attribute_of(attribute_of(*shard, "metadata"), "shard_offsets")),
                  view.shape};
    if (!lies_within(box, tensor.spec.shape))
      fail(Fault::kDamaged, "a shard lies outside its shape {}", to_string(tensor.spec.shape));
    tensor.pieces.push_back({box, view.source, view.offset, view.strides});
    if (shards.size() == 1) tensor.digest = digest_of(view);
  }
}

Item item_of(const Spec& spec, std::vector<Piece> pieces) {
  return tensor_item(spec, [all = std::move(pieces)](const Box& wanted, const PieceVisitor& visit) {
    for (const Piece& piece : all) {
      if (intersect(piece.box, wanted)) visit(piece);
    }
  });
}

}  // namespace shardkeep::torch
