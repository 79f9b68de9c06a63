// A choice k means: every region of the tensor is written by its k-th holder. Choosing for a whole
// tensor at once keeps the parts of a sharded and replicated tensor (HSDP) in one run.
#include "plan/balance.h"

#include <map>
#include <queue>

#include "base/numbers.h"

namespace shardkeep {
namespace {

// Choice `choice` writes the range from `begin` to `end` of the largest replicated region's bytes,
// and the like share of the other regions.
struct Share {
  size_t choice;
  int64_t begin;
  int64_t end;
  friend auto operator<=>(const Share&, const Share&) = default;
};

// The bytes of a shard group that are to be spread.
struct Demand {
  const ShardGroup* shard_group;
  size_t choices = 1;
  int64_t bytes = 0;                       // Of the largest replicated region.
  const std::vector<int>* pool = nullptr;  // Its holders.
};

bool is_replicated(const ShardGroup& shard_group, const HeldRegion& held) {
  return shard_group.spec.kind == Kind::kTensor && shard_group.spec.scope == Scope::kShared &&
         held.holders.size() > 1;
}

Demand demand_of(const ShardGroup& shard_group) {
  Demand demand{&shard_group};
  for (const HeldRegion& held : shard_group.regions) {
    if (!is_replicated(shard_group, held)) continue;
    demand.choices = std::max(demand.choices, held.holders.size());
    const int64_t bytes = held.region.size() * size_of(shard_group.spec.dtype);
    if (bytes > demand.bytes) {
      demand.bytes = bytes;
      demand.pool = &held.holders;
    }
  }
  return demand;
}

// The level up to which `bytes` more would fill the lowest of `levels`.
int64_t water_level(std::vector<int64_t> levels, int64_t bytes) {
  std::ranges::sort(levels);
  for (size_t count = 1;; ++count) {
    bytes += levels[count - 1];
    const int64_t level = ceil_div(bytes, static_cast<int64_t>(count));
    if (count == levels.size() || level <= levels[count]) return level;
  }
}

class Balancer {
 public:
  Balancer(int world_size, int64_t least_piece)
      : loads_(static_cast<size_t>(world_size)), least_piece_(least_piece) {}

  // `pending` is what the demand's pool has still to write, this demand included.
  void spread(const Demand& demand, int64_t pending) {
    const ShardGroup& shard_group = *demand.shard_group;
    const std::vector<int64_t> levels = levels_of(demand);
    const int64_t target = water_level(levels, pending);
    using Level = std::pair<int64_t, size_t>;
    std::priority_queue<Level, std::vector<Level>, std::greater<>> lowest;
    for (size_t choice = 0; choice < levels.size(); ++choice)
      lowest.emplace(levels[choice], choice);

    std::map<std::vector<Share>, std::vector<uint32_t>> members;
    for (const uint32_t member : shard_group.members) {
      std::vector<Share> shares;
      for (int64_t done = 0; done < demand.bytes;) {
        const auto [level, choice] = lowest.top();
        lowest.pop();
        int64_t taken = std::max(target - level, least_piece_);
        if (demand.bytes - done - taken < least_piece_) taken = demand.bytes - done;
        shares.push_back({choice, done, done + taken});
        lowest.emplace(level + taken, choice);
        done += taken;
      }
      members[shares].push_back(member);
    }
    for (auto& [shares, ids] : members) add_family(demand, shares, std::move(ids));
  }

  std::vector<Family> take() { return std::move(families_); }

 private:
  static int holder(const HeldRegion& held, size_t choice) {
    return held.holders[choice % held.holders.size()];
  }

  // For each choice, the load of the busiest rank that it would add to.
  std::vector<int64_t> levels_of(const Demand& demand) const {
    std::vector<int64_t> levels(demand.choices);
    for (const HeldRegion& held : demand.shard_group->regions) {
      if (!is_replicated(*demand.shard_group, held)) continue;
      for (size_t choice = 0; choice < levels.size(); ++choice) {
        const int first = holder(held, choice);
        for (int i = 0; i < held.count; ++i) {
          const int rank = first + (i * held.rank_step);
          levels[choice] = std::max(levels[choice], loads_[static_cast<size_t>(rank)]);
        }
      }
    }
    return levels;
  }

  // Where a share that starts at byte `at` starts in `region`: at a row, if rows are short enough.
  int64_t cut(const Demand& demand, const Region& region, int64_t at) const {
    if (at == demand.bytes) return region.end;
    __extension__ using Wide = __int128;
    const auto position = static_cast<int64_t>(Wide{region.size()} * at / demand.bytes);
    const int64_t longest = least_piece_ / 4 / size_of(demand.shard_group->spec.dtype);
    const Dims units = dense_strides(region.box.shape, 1);
    const auto* unit = std::ranges::find_if(units, [&](int64_t size) { return size <= longest; });
    return std::max(region.begin,
                    round_down(region.begin + position, unit == units.end() ? 1 : *unit));
  }

  void add_family(const Demand& demand, const std::vector<Share>& shares,
                  std::vector<uint32_t> members) {
    const ShardGroup& shard_group = *demand.shard_group;
    std::vector<PartRun> runs;
    std::vector<Part> parts;
    for (const HeldRegion& held : shard_group.regions) {
      const auto add = [&](const Region& region, int rank) {
        held.count > 1 ? runs.push_back(held.run({region, rank})) : parts.push_back({region, rank});
      };
      if (shard_group.spec.scope != Scope::kShared) {
        for (const int rank : held.holders) add(held.region, rank);
      } else if (!is_replicated(shard_group, held)) {
        add(held.region, held.holders[0]);
      } else {
        for (const Share& share : shares) {
          const Region region{held.region.box, cut(demand, held.region, share.begin),
                              cut(demand, held.region, share.end)};
          if (region.size() > 0) add(region, holder(held, share.choice));
        }
      }
    }
    std::ranges::move(compress(std::move(parts)), std::back_inserter(runs));
    for (const PartRun& run : runs) {
      const int64_t bytes =
          run.first.region.size() * size_of(shard_group.spec.dtype) * std::ssize(members);
      for (int i = 0; i < run.count; ++i) loads_[static_cast<size_t>(run.rank(i))] += bytes;
    }
    families_.push_back(
        {shard_group.spec, 0, std::move(members), std::move(runs), shares.size() > 1});
  }

  std::vector<int64_t> loads_;
  int64_t least_piece_;
  std::vector<Family> families_;
};

}  // namespace

std::vector<Family> assign_writers(const std::vector<ShardGroup>& shard_groups, int world_size,
                                   int64_t least_piece) {
  std::vector<Demand> demands;
  std::map<std::vector<int>, int64_t> pending;
  const auto total = [](const Demand& d) { return d.bytes * std::ssize(d.shard_group->members); };
  for (const ShardGroup& shard_group : shard_groups) {
    const Demand& demand = demands.emplace_back(demand_of(shard_group));
    if (demand.pool != nullptr) pending[*demand.pool] += total(demand);
  }
  // What has the fewest choices goes first, and then the large before the small.
  std::ranges::stable_sort(demands, [](const Demand& a, const Demand& b) {
    return std::pair(a.choices, -a.bytes) < std::pair(b.choices, -b.bytes);
  });
  Balancer balancer(world_size, least_piece);
  for (const Demand& demand : demands) {
    if (demand.pool == nullptr) {
      balancer.spread(demand, 0);
    } else {
      int64_t& left = pending[*demand.pool];
      balancer.spread(demand, left);
      left -= total(demand);
    }
  }
  return balancer.take();
}

}  // namespace shardkeep
