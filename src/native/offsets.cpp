#include "native/offsets.h"

#include "base/numbers.h"

namespace shardkeep::native {

namespace {

// Whether each rank is in only one run. If not, a rank may have several parts.
bool has_ranks_apart(const std::vector<PartRun>& runs) {
  std::vector<std::pair<int, int>> spans;
  for (const PartRun& run : runs) {
    if (run.count > 1 && run.rank_step == 0) return false;
    spans.emplace_back(std::minmax({run.rank(0), run.rank(run.count - 1)}));
  }
  std::ranges::sort(spans);
  const auto meet = [](const auto& a, const auto& b) { return a.second >= b.first; };
  return std::ranges::adjacent_find(spans, meet) == spans.end();
}

}  // namespace

// The usual case, in which it takes one quick pass.
std::vector<Offsets::PartGroup> Offsets::place_alone(const Family& family, const PartRun& run,
                                                     std::vector<int64_t>& ends) {
  const int64_t item = size_of(family.spec.dtype);
  const int64_t bytes = run.first.region.size() * item;
  const int64_t added = checked_mul(bytes, std::ssize(family.members));
  std::vector<PartGroup> groups;
  int64_t before = -1;
  int64_t after = 0;
  for (int i = 0; i < run.count; ++i) {
    int64_t& end = ends[static_cast<size_t>(run.rank(i))];
    if (end != before) {
      if (end % item != 0) fail(Fault::kDamaged, "its tensors are not aligned");
      groups.push_back({i, {end, bytes}});
      before = end;
      after = checked_add(end, added);
    }
    end = after;
  }
  return groups;
}

Offsets::Offsets(const Index& index) {
  const auto ranks = static_cast<size_t>(index.world_size);
  // Of each rank: the bytes of one member, and how many of those have been placed.
  std::vector<int64_t> strides(ranks);
  std::vector<int64_t> placed(ranks);
  for (const Family& family : index.families) {
    auto& runs = groups_.emplace_back();
    if (family.spec.kind != Kind::kTensor) continue;
    std::vector<int64_t>& ends = data_sizes_.try_emplace(family.file, ranks).first->second;
    if (has_ranks_apart(family.runs)) {
      for (const PartRun& run : family.runs) runs.push_back(place_alone(family, run, ends));
      continue;
    }
    const int64_t item = size_of(family.spec.dtype);
    for (const PartRun& run : family.runs) {
      const int64_t bytes = run.first.region.size() * item;
      for (int i = 0; i < run.count; ++i) {
        int64_t& stride = strides[static_cast<size_t>(run.rank(i))];
        stride = checked_add(stride, bytes);
      }
    }
    for (const PartRun& run : family.runs) {
      const int64_t bytes = run.first.region.size() * item;
      std::vector<PartGroup>& groups = runs.emplace_back();
      for (int i = 0; i < run.count; ++i) {
        const auto rank = static_cast<size_t>(run.rank(i));
        const PartOffset at{checked_add(ends[rank], placed[rank]), strides[rank]};
        if (groups.empty() || groups.back().at != at) {
          if (at.first % item != 0) fail(Fault::kDamaged, "its tensors are not aligned");
          groups.push_back({i, at});
        }
        placed[rank] += bytes;
        if (placed[rank] < at.stride) continue;
        ends[rank] = checked_add(ends[rank], checked_mul(at.stride, std::ssize(family.members)));
        strides[rank] = placed[rank] = 0;
      }
    }
  }
}

PartOffset Offsets::of(size_t family, size_t run, int i) const {
  const std::vector<PartGroup>& groups = groups_[family][run];
  return std::prev(std::ranges::upper_bound(groups, i, {}, &PartGroup::first_part))->at;
}

}  // namespace shardkeep::native
