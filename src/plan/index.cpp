#include "plan/index.h"

#include <tuple>

#include "base/error.h"
#include "base/numbers.h"
#include "base/text.h"
#include "tensor/tiling.h"

namespace shardkeep {
namespace {

// Orders parts so that those which could form a run along `axis` follow each other.
bool comes_first(const Part& a, const Part& b, int axis) {
  const Region& x = a.region;
  const Region& y = b.region;
  if (axis < 0) return std::tie(x, a.rank) < std::tie(y, b.rank);
  const auto order =
      std::tie(x.box.shape, x.begin, x.end) <=> std::tie(y.box.shape, y.begin, y.end);
  if (std::is_neq(order)) return std::is_lt(order);
  const auto along = static_cast<size_t>(axis);
  for (size_t d = 0; d < x.box.offset.size(); ++d) {
    if (d != along && x.box.offset[d] != y.box.offset[d]) return x.box.offset[d] < y.box.offset[d];
  }
  return x.box.offset[along] < y.box.offset[along];
}

std::vector<PartRun> runs_along(std::vector<Part>& parts, int axis) {
  const auto order = [axis](const Part& a, const Part& b) { return comes_first(a, b, axis); };
  if (!std::ranges::is_sorted(parts, order)) std::ranges::sort(parts, order);
  std::vector<PartRun> runs;
  for (const Part& part : parts) {
    PartRun* last = runs.empty() ? nullptr : &runs.back();
    if (last != nullptr && last->region(last->count) == part.region &&
        (last->count == 1 || last->rank(last->count) == part.rank)) {
      if (last->count++ == 1) last->rank_step = part.rank - last->first.rank;
    } else {
      runs.push_back({part, 1, axis, 0});
    }
  }
  return runs;
}

// The one region that the parts make up, if there is such.
std::optional<Region> hull_of(const PartRun& run) {
  Region hull = run.first.region;
  if (run.axis == PartRun::kFlat) {
    hull.end = hull.begin + (hull.size() * run.count);
    return hull;
  }
  if (run.axis == PartRun::kSame || !hull.is_box()) return std::nullopt;
  hull.box.shape[static_cast<size_t>(run.axis)] *= run.count;
  return Region::of(hull.box);
}

}  // namespace

Region PartRun::region(int i) const {
  Region region = first.region;
  if (axis == kFlat) {
    region.begin += i * first.region.size();
    region.end += i * first.region.size();
  } else if (axis != kSame) {
    const auto d = static_cast<size_t>(axis);
    region.box.offset[d] += i * region.box.shape[d];
  }
  return region;
}

std::optional<int> PartRun::part_of(int rank) const {
  const int i = rank_step == 0 ? 0 : (rank - first.rank) / rank_step;
  return i >= 0 && i < count && this->rank(i) == rank ? std::optional(i) : std::nullopt;
}

std::pair<int, int> PartRun::touching(const Box& wanted) const {
  if (count == 1 || axis == kSame) return {0, count};
  const Box& box = first.region.box;
  const auto range = [&](int64_t begin, int64_t end, int64_t step) {
    const auto clamp = [&](int64_t i) { return static_cast<int>(std::min<int64_t>(i, count)); };
    return std::pair(clamp(std::max<int64_t>(begin, 0) / step),
                     clamp(ceil_div(std::max<int64_t>(end, 0), step)));
  };
  if (axis != kFlat) {
    const auto d = static_cast<size_t>(axis);
    return range(wanted.offset[d] - box.offset[d], wanted.end(d) - box.offset[d], box.shape[d]);
  }
  const auto common = intersect(box, wanted);
  if (!common) return {0, 0};
  const Dims last = index_at(*common, common->volume() - 1);
  return range(count_before(box, common->offset) - first.region.begin,
               count_before(box, last) + 1 - first.region.begin, first.region.size());
}

std::vector<PartRun> compress(std::vector<Part> parts) {
  if (parts.empty()) return {};
  const Region some = parts[0].region;
  std::vector<PartRun> best;
  for (int axis = PartRun::kSame; axis < std::ssize(some.box.shape); ++axis) {
    const auto varies = [&](const Part& part) {
      if (axis == PartRun::kFlat) return !part.region.is_box();
      const auto d = static_cast<size_t>(axis);
      return part.region.box.offset[d] != some.box.offset[d];
    };
    const bool promising =
        axis == PartRun::kSame
            ? std::ranges::all_of(parts, [&](const Part& part) { return part.region == some; })
            : std::ranges::any_of(parts, varies);
    if (!promising) continue;
    std::vector<PartRun> runs = runs_along(parts, axis);
    if (best.empty() || runs.size() < best.size()) best = std::move(runs);
    // Ranges that line up this well will not do better across their boxes.
    if (axis == PartRun::kFlat && best.size() * 16 <= parts.size()) break;
  }
  return best.empty() ? runs_along(parts, PartRun::kSame) : best;
}

bool tiles(const Dims& shape, std::span<const PartRun> runs) {
  std::vector<Box> boxes;
  const auto add = [&](const Box& box) { boxes.push_back(box); };
  for (const PartRun& run : runs) {
    const auto hull = hull_of(run);
    if (hull) for_each_box(*hull, add);
    for (int i = 0; !hull && i < run.count; ++i) for_each_box(run.region(i), add);
  }
  return !find_tiling_flaw(shape, boxes);
}

void check_tiling(std::string_view name, const Dims& shape, std::span<const PartRun> runs) {
  if (tiles(shape, runs)) return;
  std::vector<Box> boxes;
  std::vector<int> ranks;
  for (const PartRun& run : runs) {
    for (int i = 0; i < run.count; ++i) {
      for_each_box(run.region(i), [&](const Box& box) {
        boxes.push_back(box);
        ranks.push_back(run.rank(i));
      });
    }
  }
  const auto flaw = find_tiling_flaw(shape, boxes);
  if (!flaw) return;
  if (flaw->covering.empty()) {
    fail(Fault::kInvalid,
         "the shards of {} leave a gap: no rank holds element {} of its shape {}. Check their "
         "offsets, and that every rank with a shard takes part",
         quote(name), to_string(flaw->index), to_string(shape));
  }
  const size_t a = flaw->covering.front();
  const size_t b = flaw->covering.back();
  fail(Fault::kInvalid,
       "the shards of {} overlap: element {} is in {} of rank {} and in {} of rank {}. Shards must "
       "be disjoint, or else the very same region",
       quote(name), to_string(flaw->index), to_string(boxes[a]), ranks[a], to_string(boxes[b]),
       ranks[b]);
}

}  // namespace shardkeep
