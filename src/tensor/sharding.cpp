#include "tensor/sharding.h"

#include "base/error.h"
#include "base/numbers.h"

namespace shardkeep {
namespace {

// The indices that a rank holds along one dimension, in its local order.
struct Interval {
  int64_t begin;
  int64_t size;
};
using Intervals = std::vector<Interval>;

int64_t total_size(const Intervals& intervals) {
  int64_t total = 0;
  for (const Interval& interval : intervals) total += interval.size;
  return total;
}

// Appends to `out` the chunk number `index` of `count`.
void append_chunk(const Intervals& all, int64_t count, int64_t index, Intervals& out) {
  int64_t left = ceil_div(total_size(all), count);
  int64_t skip = left * index;
  for (const Interval& interval : all) {
    const int64_t skipped = std::min(skip, interval.size);
    const int64_t taken = std::min(left, interval.size - skipped);
    skip -= skipped;
    left -= taken;
    if (taken == 0) continue;
    if (!out.empty() && out.back().begin + out.back().size == interval.begin + skipped) {
      out.back().size += taken;
    } else {
      out.push_back({interval.begin + skipped, taken});
    }
  }
}

// One cut of a dimension: by which mesh axis, and into how many parts before that.
struct Cut {
  size_t axis;
  int64_t split_factor;
};

// The cuts of `dim` in the order in which they are made. A split factor usually stands for axes
// further right that cut first (FSDP over TP). Where it does, that order is used as such, because
// for uneven sizes it is what FSDP2 does, and interleaving chunks is not.
std::vector<Cut> cuts_of(const OnMesh& mesh, size_t dim) {
  std::vector<Cut> as_given;
  for (size_t axis = 0; axis < mesh.placements.size(); ++axis) {
    const Placement& placement = mesh.placements[axis];
    if (placement.dim == static_cast<int>(dim)) as_given.push_back({axis, placement.split_factor});
  }
  std::vector<Cut> ordered;
  for (size_t i = as_given.size(); i-- > 0;) {
    auto at = ordered.begin();
    int64_t parts = 1;
    while (parts < as_given[i].split_factor && at != ordered.end()) {
      parts *= mesh.mesh_shape[(at++)->axis];
    }
    if (parts != as_given[i].split_factor) return as_given;
    ordered.insert(at, {as_given[i].axis, 1});
  }
  return ordered;
}

// A box of the tensor, and where it starts in the rank's shard.
struct Segment {
  Box box;
  Dims local_offset;
};

struct Shard {
  Dims shape;
  std::vector<Segment> segments;
};

// As if the axis `uncut` replicated.
Shard mesh_shard(const OnMesh& mesh, const Dims& shape, size_t position,
                 std::optional<size_t> uncut = std::nullopt) {
  const Dims coordinate = index_at(Box::whole(mesh.mesh_shape), static_cast<int64_t>(position));
  Shard shard{{}, {Segment{}}};
  for (size_t d = 0; d < shape.size(); ++d) {
    Intervals held;
    if (shape[d] > 0) held.push_back({0, shape[d]});
    for (const Cut& cut : cuts_of(mesh, d)) {
      if (cut.axis == uncut) continue;
      Intervals next;
      for (int64_t part = 0; part < cut.split_factor; ++part) {
        Intervals split;
        append_chunk(held, cut.split_factor, part, split);
        append_chunk(split, mesh.mesh_shape[cut.axis], coordinate[cut.axis], next);
      }
      held = std::move(next);
    }
    shard.shape.push_back(total_size(held));
    std::vector<Segment> product;
    for (const Segment& segment : shard.segments) {
      int64_t local = 0;
      for (const Interval& interval : held) {
        Segment& longer = product.emplace_back(segment);
        longer.box.offset.push_back(interval.begin);
        longer.box.shape.push_back(interval.size);
        longer.local_offset.push_back(local);
        local += interval.size;
      }
    }
    shard.segments = std::move(product);
  }
  return shard;
}

// The longest axis that makes the last cut of a dimension, into plain chunks.
std::optional<size_t> finest_axis(const OnMesh& mesh, size_t dimensions) {
  std::optional<size_t> finest;
  for (size_t d = 0; d < dimensions; ++d) {
    const std::vector<Cut> cuts = cuts_of(mesh, d);
    if (cuts.empty() || cuts.back().split_factor != 1) continue;
    if (!finest || mesh.mesh_shape[cuts.back().axis] > mesh.mesh_shape[*finest])
      finest = cuts.back().axis;
  }
  return finest;
}

// The positions that come first on every axis but those that `varies` picks.
template <typename Picker>
std::vector<size_t> positions_along(const OnMesh& mesh, const Picker& varies) {
  const Dims steps = dense_strides(mesh.mesh_shape, 1);
  std::vector<size_t> positions = {0};
  for (size_t axis = steps.size(); axis-- > 0;) {
    const size_t inner = positions.size();
    for (int64_t i = 1; varies(axis) && i < mesh.mesh_shape[axis]; ++i) {
      for (size_t k = 0; k < inner; ++k)
        positions.push_back(positions[k] + static_cast<size_t>(i * steps[axis]));
    }
  }
  return positions;
}

// Cuts the one box of `line` into `chunks`.
void append_box_rows(BoxRow line, int64_t chunks, std::vector<BoxRow>& rows) {
  const int64_t size = line.first.shape[line.dim];
  const int64_t chunk = ceil_div(size, chunks);
  line.first.shape[line.dim] = chunk;
  line.count = static_cast<size_t>(size / chunk);
  rows.push_back(line);
  if (size % chunk == 0) return;
  line.first.offset[line.dim] += round_down(size, chunk);
  line.first.shape[line.dim] = size % chunk;
  rows.push_back({line.first, line.position + (line.count * line.step)});
}

void check_mesh(const OnMesh& mesh, const Dims& shape) {
  check_shape(mesh.mesh_shape);
  if (mesh.placements.size() != mesh.mesh_shape.size() ||
      volume(mesh.mesh_shape) != std::ssize(mesh.ranks)) {
    fail(Fault::kInvalid, "its mesh of shape {} has {} ranks and {} placements",
         to_string(mesh.mesh_shape), mesh.ranks.size(), mesh.placements.size());
  }
  for (const Placement& placement : mesh.placements) {
    if (placement.dim < Placement::kReplicate || placement.dim >= std::ssize(shape) ||
        placement.split_factor < 1) {
      fail(Fault::kInvalid, "a tensor of shape {} cannot be sharded on dimension {}",
           to_string(shape), placement.dim);
    }
  }
}

Shard joined_shard(const ByHand& hand, const Dims& shape) {
  if (hand.boxes.empty()) fail(Fault::kInvalid, "a shard needs a box, even if an empty one");
  const bool joined = hand.boxes.size() > 1;
  if (joined && (hand.join_dim < 0 || hand.join_dim >= std::ssize(shape))) {
    fail(Fault::kInvalid, "boxes of a tensor of shape {} cannot be joined along dimension {}",
         to_string(shape), hand.join_dim);
  }
  const auto dim = static_cast<size_t>(hand.join_dim);
  Shard shard{hand.boxes[0].shape, {}};
  for (const Box& box : hand.boxes) {
    check_shape(box.shape);
    // An empty shard may start anywhere: `rank * chunk` often lies past the end.
    const bool empty = box.volume() == 0 && box.shape.size() == shape.size();
    if (!empty && !lies_within(box, shape)) {
      fail(Fault::kInvalid, "a shard of shape {} at offset {} does not fit the global shape {}",
           to_string(box.shape), to_string(box.offset), to_string(shape));
    }
    Dims local_offset = Dims::filled(shape.size(), 0);
    if (&box != hand.boxes.data()) {
      Dims expected = shard.shape;
      expected[dim] = box.shape[dim];
      if (box.shape != expected) {
        fail(Fault::kInvalid, "boxes of shapes {} and {} cannot be joined along dimension {}",
             to_string(hand.boxes[0].shape), to_string(box.shape), dim);
      }
      local_offset[dim] = shard.shape[dim];
      shard.shape[dim] = checked_add(shard.shape[dim], box.shape[dim]);
    }
    if (!empty) shard.segments.push_back({box, local_offset});
  }
  check_shape(shard.shape);
  return shard;
}

std::vector<LocalRegion> box_regions(const Shard& shard, const Dims& local_shape,
                                     const Dims& local_strides) {
  if (shard.segments.empty() && volume(local_shape) == 0) return {};
  if (local_shape != shard.shape) {
    fail(Fault::kInvalid, "the local tensor has shape {}, but its sharding gives this rank {}",
         to_string(local_shape), to_string(shard.shape));
  }
  const Dims origin = Dims::filled(local_shape.size(), 0);
  std::vector<LocalRegion> local_regions;
  local_regions.reserve(shard.segments.size());
  for (const Segment& segment : shard.segments) {
    local_regions.push_back({Region::of(segment.box),
                             offset_of(segment.local_offset, origin, local_strides),
                             local_strides});
  }
  return local_regions;
}

std::vector<LocalRegion> flat_regions(const Shard& shard, int64_t start, const Dims& local_shape,
                                      const Dims& local_strides) {
  if (local_shape.size() != 1) {
    fail(Fault::kInvalid, "a flat shard must have one dimension, not the shape {}",
         to_string(local_shape));
  }
  if (start < 0) fail(Fault::kInvalid, "a flat shard cannot start at {}", start);
  const Box all = Box::whole(shard.shape);
  const int64_t end = std::min(checked_add(start, local_shape[0]), all.volume());
  if (start >= end) return {};
  const Dims strides = dense_strides(shard.shape, local_strides[0]);
  std::vector<LocalRegion> local_regions;
  for (const Segment& segment : shard.segments) {
    const Box local{segment.local_offset, segment.box.shape};
    const auto count = [&](int64_t position) {
      return position == all.volume() ? local.volume()
                                      : count_before(local, index_at(all, position));
    };
    LocalRegion local_region{
        {segment.box, count(start), count(end)},
        offset_of(local.offset, all.offset, strides) - (start * local_strides[0]),
        strides};
    if (local_region.region.size() == 0) continue;
    if (shard.shape.size() == 1) {  // Then it is a box, and so equal to that box on another rank.
      local_region.offset += local_region.region.begin * strides[0];
      local_region.region = Region::of(boxes_of(local_region.region)[0]);
    }
    local_regions.push_back(std::move(local_region));
  }
  return local_regions;
}

}  // namespace

MeshRanks::MeshRanks(std::vector<int> ranks) {
  // Those that are made one after another are mostly equal.
  thread_local std::weak_ptr<const std::vector<int>> last;
  ranks_ = last.lock();
  if (ranks_ && *ranks_ == ranks) return;
  last = ranks_ = std::make_shared<const std::vector<int>>(std::move(ranks));
}

std::vector<Box> mesh_boxes(const OnMesh& mesh, const Dims& shape, size_t position) {
  std::vector<Box> boxes;
  for (Segment& segment : mesh_shard(mesh, shape, position).segments) {
    boxes.push_back(std::move(segment.box));
  }
  return boxes;
}

std::vector<BoxRow> mesh_box_rows(const OnMesh& mesh, const Dims& shape) {
  const std::optional<size_t> finest = finest_axis(mesh, shape.size());
  const int64_t length = finest ? mesh.mesh_shape[*finest] : 1;
  const auto step = static_cast<size_t>(finest ? dense_strides(mesh.mesh_shape, 1)[*finest] : 0);
  const auto cuts_coarsely = [&](size_t axis) {
    return axis != finest && mesh.placements[axis].dim != Placement::kReplicate;
  };
  std::vector<BoxRow> rows;
  for (const size_t start : positions_along(mesh, cuts_coarsely)) {
    const Shard line = mesh_shard(mesh, shape, start, finest);
    if (finest && line.segments.size() == 1) {
      const auto dim = static_cast<size_t>(mesh.placements[*finest].dim);
      append_box_rows({line.segments[0].box, start, 1, dim, step}, length, rows);
      continue;
    }
    for (size_t i = 0; !line.segments.empty() && i < static_cast<size_t>(length); ++i) {
      for (const Box& box : mesh_boxes(mesh, shape, start + (i * step)))
        rows.push_back({box, start + (i * step)});
    }
  }
  return rows;
}

std::vector<size_t> copy_offsets(const OnMesh& mesh) {
  return positions_along(
      mesh, [&](size_t axis) { return mesh.placements[axis].dim == Placement::kReplicate; });
}

std::vector<LocalRegion> local_regions_of(const Sharding& sharding, const Dims& shape, int rank,
                                          const Dims& local_shape, const Dims& local_strides) {
  check_shape(shape);
  if (const auto* mesh = std::get_if<OnMesh>(&sharding)) {
    check_mesh(*mesh, shape);
    const auto position = std::ranges::find(mesh->ranks, rank) - mesh->ranks.begin();
    if (position == std::ssize(mesh->ranks)) return {};
    return box_regions(mesh_shard(*mesh, shape, static_cast<size_t>(position)), local_shape,
                       local_strides);
  }
  const auto* hand = std::get_if<ByHand>(&sharding);
  const Shard shard = joined_shard(hand != nullptr ? *hand : ByHand{{Box::whole(shape)}}, shape);
  if (hand != nullptr && hand->flat_start) {
    return flat_regions(shard, *hand->flat_start, local_shape, local_strides);
  }
  return box_regions(shard, local_shape, local_strides);
}

}  // namespace shardkeep
