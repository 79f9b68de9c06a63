#include "plan/held_region.h"

#include <tuple>

namespace shardkeep {
namespace {

// `ranks` are ascending, and usually have no gap.
bool is_among(const std::vector<int>& ranks, int rank) {
  if (rank < ranks.front() || rank > ranks.back()) return false;
  return ranks.back() - ranks.front() < std::ssize(ranks) ||
         std::ranges::binary_search(ranks, rank);
}

// Whether the row's positions are all among `ranks`, `step` apart, in each of its copies.
bool is_regular(const OnMesh& mesh, const BoxRow& row, const std::vector<size_t>& offsets,
                const std::vector<int>& ranks, int step) {
  for (const size_t offset : offsets) {
    const int* rank = &mesh.ranks[row.position + offset];
    for (size_t i = 0; i < row.count; ++i) {
      if (!is_among(ranks, rank[i * row.step]) ||
          rank[i * row.step] != rank[0] + (static_cast<int64_t>(i) * step))
        return false;
    }
  }
  return true;
}

std::vector<HeldRegion> merge_equal(std::vector<HeldRegion> held) {
  const auto key = [](const HeldRegion* h) {
    return std::tie(h->region, h->count, h->axis, h->rank_step);
  };
  std::vector<HeldRegion*> ordered;
  ordered.reserve(held.size());
  for (HeldRegion& one : held) ordered.push_back(&one);
  std::ranges::sort(ordered, {}, key);
  std::vector<HeldRegion> merged;
  merged.reserve(held.size());
  for (HeldRegion* one : ordered) {
    if (merged.empty() || key(&merged.back()) != key(one)) {
      merged.push_back(std::move(*one));
    } else {
      std::ranges::copy(one->holders, std::back_inserter(merged.back().holders));
    }
  }
  for (HeldRegion& one : merged) {
    if (!std::ranges::is_sorted(one.holders)) std::ranges::sort(one.holders);
  }
  return merged;
}

// Makes runs of the single regions that have one holder.
std::vector<HeldRegion> line_up(std::vector<HeldRegion> held) {
  std::vector<HeldRegion> lined;
  std::vector<Part> parts;
  parts.reserve(held.size());
  for (HeldRegion& one : held) {
    one.count == 1 && one.holders.size() == 1
        ? parts.push_back({std::move(one.region), one.holders[0]})
        : lined.push_back(std::move(one));
  }
  for (const PartRun& run : compress(std::move(parts)))
    lined.push_back({run.first.region, {run.first.rank}, run.count, run.axis, run.rank_step});
  return lined;
}

std::vector<HeldRegion> take_apart(const std::vector<HeldRegion>& held) {
  std::vector<HeldRegion> singles;
  for (const HeldRegion& one : held) {
    const PartRun run = one.run({one.region, 0});
    for (int i = 0; i < run.count; ++i) {
      singles.push_back({run.region(i), one.holders});
      for (int& holder : singles.back().holders) holder += run.rank(i);
    }
  }
  return singles;
}

// A region that one rank holds twice is there twice, for the tiling check to report.
std::vector<PartRun> first_copies(const std::vector<HeldRegion>& held) {
  std::vector<PartRun> runs;
  for (const HeldRegion& one : held) {
    runs.push_back(one.run({one.region, one.holders[0]}));
    if (const auto twice = std::ranges::adjacent_find(one.holders); twice != one.holders.end())
      runs.push_back(one.run({one.region, *twice}));
  }
  return runs;
}

}  // namespace

void append_held(const OnMesh& mesh, const Dims& shape, const std::vector<int>& ranks,
                 std::vector<HeldRegion>& held) {
  const std::vector<size_t> offsets = copy_offsets(mesh);
  const auto append = [&](HeldRegion one, size_t position) {
    for (const size_t offset : offsets) {
      const int rank = mesh.ranks[position + offset];
      if (is_among(ranks, rank)) one.holders.push_back(rank);
    }
    if (!one.holders.empty()) held.push_back(std::move(one));
  };
  for (const BoxRow& row : mesh_box_rows(mesh, shape)) {
    const int* first = &mesh.ranks[row.position];
    const PartRun run{{Region::of(row.first), 0},
                      static_cast<int>(row.count),
                      row.count > 1 ? static_cast<int>(row.dim) : PartRun::kSame,
                      row.count > 1 ? first[row.step] - first[0] : 0};
    if (run.rank_step != 0 && is_regular(mesh, row, offsets, ranks, run.rank_step)) {
      append({run.first.region, {}, run.count, run.axis, run.rank_step}, row.position);
      continue;
    }
    for (size_t i = 0; i < row.count; ++i)
      append({run.region(static_cast<int>(i)), {}}, row.position + (i * row.step));
  }
}

std::vector<HeldRegion> holders_of(std::span<const PartRun> runs) {
  std::vector<HeldRegion> held;
  for (const PartRun& run : runs) {
    for (int i = 0; i < run.count; ++i) held.push_back({run.region(i), {run.rank(i)}});
  }
  return merge_equal(std::move(held));
}

void check_tiling(std::string_view name, const Dims& shape, const std::vector<HeldRegion>& held) {
  check_tiling(name, shape, first_copies(held));
}

std::vector<HeldRegion> tiling_of(std::string_view name, const Dims& shape,
                                  std::vector<HeldRegion> held) {
  held = line_up(merge_equal(std::move(held)));
  if (tiles(shape, first_copies(held))) return held;
  // Ranks with different meshes may hold the same regions in different runs.
  held = merge_equal(take_apart(held));
  check_tiling(name, shape, held);
  return held;
}

}  // namespace shardkeep
