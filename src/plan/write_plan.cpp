#include "plan/write_plan.h"

#include <map>

#include "plan/balance.h"
#include "tensor/names.h"

namespace shardkeep {
namespace {

// The most boxes that one member of the family can put into one rank's file. `boxes` has a zero for
// each rank, before and after.
int64_t most_boxes(const Family& family, std::vector<int64_t>& boxes) {
  if (family.spec.kind != Kind::kTensor) return 0;
  int64_t most = 0;
  for (const PartRun& run : family.runs) {
    const int64_t each = run.first.region.is_box() ? 1 : 2 * std::ssize(family.spec.shape);
    for (int i = 0; i < run.count; ++i)
      most = std::max(most, boxes[static_cast<size_t>(run.rank(i))] += each);
  }
  for (const PartRun& run : family.runs) {
    for (int i = 0; i < run.count; ++i) boxes[static_cast<size_t>(run.rank(i))] = 0;
  }
  return most;
}

// An upper bound on a box's line in a safetensors header.
int64_t header_line(std::string_view name, const Dims& shape) {
  const auto escaped = [](unsigned char c) { return c < 0x20 || c == '"' || c == '\\'; };
  return std::ssize(name) + (5 * std::ranges::count_if(name, escaped)) + 112 +
         (60 * std::ssize(shape));
}

// Numbers the files from `file` on, starting another before any rank's header could grow too large.
void assign_files(std::vector<Family> families, const std::vector<std::string>& names,
                  int world_size, int64_t header_limit, int file, std::vector<Family>& placed) {
  std::vector<int64_t> counts(static_cast<size_t>(world_size));
  int64_t header = 0;
  for (Family& family : families) {
    const int64_t boxes = most_boxes(family, counts);
    const std::vector<uint32_t> members = std::exchange(family.members, {});
    for (const uint32_t member : members) {
      const int64_t added = boxes * header_line(names[member], family.spec.shape);
      const bool full = header > 0 && header + added > header_limit;
      if (full) ++file;
      header = (full ? 0 : header) + added;
      if (full || member == members.front()) placed.emplace_back(family).file = file;
      placed.back().members.push_back(member);
    }
  }
}

// Returns first the shard groups that change, and then groups of frozen ones. One changed tensor
// makes its whole group be written again. So frozen tensors are kept apart by top-level key (an EMA
// copy from its model), and small ones, which a program may update by hand, from large ones.
std::vector<std::vector<ShardGroup>> groups_of(std::vector<ShardGroup> shard_groups,
                                               const std::vector<std::string>& names) {
  constexpr size_t kMostGroups = 16;
  constexpr int64_t kSmall = 64 * kKiB;
  std::vector<std::vector<ShardGroup>> groups(1);
  std::map<std::pair<std::string_view, bool>, size_t> numbers;
  for (ShardGroup& shard_group : shard_groups) {
    if (!shard_group.is_frozen) {
      groups[0].push_back(std::move(shard_group));
      continue;
    }
    std::map<size_t, std::vector<uint32_t>> members;
    for (const uint32_t member : shard_group.members) {
      const std::pair key(top_level_key(names[member]), shard_group.spec.bytes() < kSmall);
      const size_t next = std::min(numbers.size() + 1, kMostGroups);
      members[numbers.try_emplace(key, next).first->second].push_back(member);
    }
    for (auto& [number, ids] : members) {
      groups.resize(std::max(groups.size(), number + 1));
      groups[number].push_back(
          {shard_group.spec, shard_group.may_differ, std::move(ids), shard_group.regions});
    }
  }
  return groups;
}

std::vector<ReplicatedRegion> replicated_regions_of(const std::vector<ShardGroup>& shard_groups,
                                                    int rank) {
  std::vector<ReplicatedRegion> replicated;
  for (const ShardGroup& shard_group : shard_groups) {
    const bool is_kept_apart = shard_group.spec.scope == Scope::kCopies;
    if (shard_group.spec.kind == Kind::kContainer ||
        (shard_group.spec.scope != Scope::kShared && !is_kept_apart))
      continue;
    for (const HeldRegion& held : shard_group.regions) {
      const std::vector<int>& holders = held.holders;
      PartRun run = held.run({held.region, 0});
      for (size_t k = 0; holders.size() > 1 && k < holders.size(); ++k) {
        run.first.rank = holders[k];
        const auto i = run.part_of(rank);
        if (!i) continue;
        const int next = holders[(k + 1) % holders.size()] + (*i * held.rank_step);
        replicated.push_back(
            {shard_group.members, run.region(*i), next, shard_group.may_differ, is_kept_apart});
      }
    }
  }
  return replicated;
}

// The names that are expected to differ, and the smallest of the others, up to `bytes` on a rank.
std::vector<bool> worth_comparing(const GlobalLayout& layout, int64_t bytes) {
  std::vector<bool> chosen(layout.names.size());
  std::multimap<int64_t, const ShardGroup*> by_size;
  for (const ShardGroup& shard_group : layout.shard_groups) {
    if (shard_group.spec.scope != Scope::kShared) continue;
    int64_t largest = 0;
    for (const HeldRegion& held : shard_group.regions) {
      if (held.holders.size() > 1) largest = std::max(largest, held.region.size());
    }
    by_size.emplace(shard_group.may_differ ? 0 : largest * size_of(shard_group.spec.dtype),
                    &shard_group);
  }
  for (const auto& [size, shard_group] : by_size) {
    for (const uint32_t member : shard_group->members) {
      bytes -= size;
      if (bytes < 0) return chosen;
      chosen[member] = true;
    }
  }
  return chosen;
}

}  // namespace

WritePlan plan_writes(const Descriptions& descriptions, const NameSet& differing, int world_size,
                      int rank, const PlanLimits& limits) {
  GlobalLayout layout = merge_descriptions(descriptions, differing);
  std::vector<ReplicatedRegion> replicated = replicated_regions_of(layout.shard_groups, rank);
  std::vector<bool> always_compared = worth_comparing(layout, limits.compared_bytes);
  std::vector<Family> families;
  int file = 0;
  // Each group is spread on its own, so that its files do not depend on the rest of the state.
  for (const std::vector<ShardGroup>& group :
       groups_of(std::move(layout.shard_groups), layout.names)) {
    std::vector<Family> own = assign_writers(group, world_size, limits.least_piece);
    // By falling item size, so that every tensor is aligned with no padding between them. Within
    // one size by first member, so that files roughly follow the order of the state.
    std::ranges::stable_sort(own, {}, [](const Family& family) {
      return std::pair(-size_of(family.spec.dtype), family.members[0]);
    });
    assign_files(std::move(own), layout.names, world_size, limits.header_bytes, file, families);
    file = std::max(kFirstFrozenFile, families.empty() ? 0 : families.back().file + 1);
  }
  // A difference that a sample missed would make such a tensor a mixture of its holders' copies.
  for (const Family& family : families) {
    if (!family.is_cut) continue;
    for (const uint32_t member : family.members) always_compared[member] = true;
  }
  return {{world_size, std::move(layout.names), std::move(families), std::move(layout.ties)},
          std::move(replicated),
          std::move(always_compared)};
}

}  // namespace shardkeep
