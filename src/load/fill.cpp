#include "load/fill.h"

#include "base/text.h"
#include "engine/compare.h"
#include "engine/transfer.h"
#include "engine/upload.h"

namespace shardkeep {
namespace {

// The addresses between which a box of a tensor lies.
struct Extent {
  uintptr_t begin;
  uintptr_t end;
  uint32_t tensor;
  bool overlaps;  // Its addresses overlap another's, though their elements may only interleave.
};

Extent extent_of(const Box& box, const Destination& to, uint32_t tensor) {
  int64_t low = 0;
  int64_t high = size_of(to.dtype);
  bool overlaps = false;
  for (size_t d = 0; d < box.shape.size(); ++d) {
    (to.strides[d] < 0 ? low : high) += (box.shape[d] - 1) * to.strides[d];
    // It overlaps itself if a step in this dimension does not clear those of smaller stride.
    int64_t inner = size_of(to.dtype);
    for (size_t e = 0; e < box.shape.size(); ++e) {
      if (e != d && std::abs(to.strides[e]) <= std::abs(to.strides[d])) {
        inner += (box.shape[e] - 1) * std::abs(to.strides[e]);
      }
    }
    overlaps = overlaps || (box.shape[d] > 1 && std::abs(to.strides[d]) < inner);
  }
  return {reinterpret_cast<uintptr_t>(to.data + low), reinterpret_cast<uintptr_t>(to.data + high),
          tensor, overlaps};
}

// A tensor that has grown reaches past what is stored.
template <typename Visit>
void for_each_stored_box(const Item& item, const Region& region, const Visit& visit) {
  const Box stored = Box::whole(item.spec->shape);
  for_each_box(region, [&](const Box& box) {
    if (const auto common = intersect(box, stored)) visit(*common);
  });
}

template <typename Visit>
void for_each_destination(const Match::Tensor& tensor, DType dtype, const LocalRegion& local,
                          const Region& region, const Visit& visit) {
  const LiveEntry& entry = *tensor.entry;
  for_each_stored_box(tensor.item, region, [&](const Box& box) {
    const int64_t offset = offset_of(box.offset, local.region.box.offset, local.strides);
    visit(box, Destination{entry.data + (local.offset + offset), local.strides, dtype});
  });
}

// Reads the tensor again, and fails unless memory still holds just that.
void check_survived(const Sources& sources, const State& state, const Match::Tensor& tensor,
                    const IoOptions& io) {
  const LocalLayout& form = state.layout_of(*tensor.entry);
  const DType dtype = form.spec.dtype;
  const int64_t step = std::min(8 * kMiB, io.max_memory / 4) / size_of(dtype);
  const auto compare_box = [&](const Box& box, const Destination& live) {
    std::vector<std::byte> stored(static_cast<size_t>(box.volume() * size_of(dtype)));
    read_box(sources, tensor.entry->name, tensor.item, box, dtype, stored.data(), io);
    const StridedView strip{live.data, box.shape, live.strides, size_of(dtype)};
    if (std::ranges::equal(Gathered(state.device().get(), {&strip, 1})[0], stored)) return;
    fail(Fault::kInvalid,
         "{} shares memory with itself or with another tensor of the state, which the checkpoint "
         "gives other values; give each tensor memory of its own",
         quote(tensor.entry->name));
  };
  for (const LocalRegion& local : form.local_regions) {
    const Region& all = local.region;
    for (int64_t at = all.begin; at < all.end; at += step) {
      for_each_destination(tensor, dtype, local, {all.box, at, std::min(at + step, all.end)},
                           compare_box);
    }
  }
}

}  // namespace

void check_twins(const Checkpoint& checkpoint, const State& state, const Match& match,
                 const IoOptions& io) {
  for (const Match::Twin& twin : match.twins) {
    std::vector<Pair> pairs;
    for (const LocalRegion& local : state.layout_of(*twin.alias).local_regions) {
      for_each_stored_box(twin.alias_item, local.region, [&](const Box& box) {
        pairs.push_back({twin.alias->name,
                         {&checkpoint.sources, &twin.alias_item},
                         {&checkpoint.sources, &twin.owner_item},
                         Region::of(box)});
      });
    }
    const std::vector<Mismatch> found = compare(pairs, io);
    if (std::ranges::any_of(found, [](const Mismatch& m) { return m.count > 0; })) {
      fail(Fault::kInvalid,
           "{} and {} are one tensor in the state, but differ in the checkpoint; untie them",
           quote(twin.owner->name), quote(twin.alias->name));
    }
  }
}

std::vector<bool> find_overlapping(const State& state, const Match& match) {
  std::vector<Extent> extents;
  extents.reserve(match.tensors.size());
  for (uint32_t id = 0; id < match.tensors.size(); ++id) {
    const LocalLayout& form = state.layout_of(*match.tensors[id].entry);
    for (const LocalRegion& local : form.local_regions) {
      for_each_destination(match.tensors[id], form.spec.dtype, local, local.region,
                           [&](const Box& box, const Destination& to) {
                             extents.push_back(extent_of(box, to, id));
                           });
    }
  }

  // The boxes of one tensor interleave, but never collide.
  std::vector<bool> overlapping(match.tensors.size());
  std::ranges::sort(extents, {}, &Extent::begin);
  std::vector<const Extent*> open;
  for (const Extent& extent : extents) {
    if (extent.overlaps) overlapping[extent.tensor] = true;
    std::erase_if(open, [&](const Extent* other) { return other->end <= extent.begin; });
    for (const Extent* other : open) {
      if (other->tensor != extent.tensor)
        overlapping[other->tensor] = overlapping[extent.tensor] = true;
    }
    open.push_back(&extent);
  }
  return overlapping;
}

void fill(const Sources& sources, const State& state, const Match& match, const IoOptions& io,
          const Portions& portions) {
  // There may be as many copies as tensors times ranks, so they are run a batch at a time.
  const auto batch = static_cast<size_t>(io.max_memory) / 8 / sizeof(Copy);
  std::vector<Copy> copies;
  copies.reserve(std::min(batch, match.tensors.size()));
  std::optional<Uploader> uploader;
  if (state.device()) uploader.emplace(*state.device(), io);
  for (uint32_t id = 0; id < match.tensors.size(); ++id) {
    const Match::Tensor& tensor = match.tensors[id];
    const LocalLayout& form = state.layout_of(*tensor.entry);
    for (const LocalRegion& local : form.local_regions) {
      const auto portion = portions.find({id, &local});
      const Region& region = portion == portions.end() ? local.region : portion->second;
      if (region.size() == 0) continue;
      for_each_destination(tensor, form.spec.dtype, local, region,
                           [&](const Box& box, const Destination& to) {
                             const std::string& name = tensor.entry->name;
                             if (uploader)
                               return uploader->plan(name, tensor.item, box, to, copies);
                             plan_copies(name, tensor.item, box, to, copies);
                           });
    }
    if (copies.size() >= batch || id + 1 == match.tensors.size()) {
      uploader ? uploader->run(sources, copies) : run_copies(sources, copies, io);
      copies.clear();
    }
  }
  if (uploader && state.device()->must_repeat_uploads())
    return fill(sources, state, match, io, portions);
  const std::vector<bool> overlapping = find_overlapping(state, match);
  for (size_t id = 0; id < overlapping.size(); ++id) {
    if (overlapping[id]) check_survived(sources, state, match.tensors[id], io);
  }
}

}  // namespace shardkeep
