// Merges all ranks' descriptions: each name once, with who holds what of it.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "plan/description.h"
#include "plan/held_region.h"

namespace shardkeep {

// Entries that the same ranks hold in the same way, so that they are checked and planned as one. If
// the scope is kShared or kCopies, the regions tile the tensor. Otherwise there is one region, of
// which each holder has its own, and a name is in one group for each spec that ranks gave it.
struct ShardGroup {
  Spec spec;
  bool may_differ = false;  // Copies are expected to differ, but are stored once until they do.
  std::vector<uint32_t> members;
  std::vector<HeldRegion> regions;
  bool is_frozen = false;  // It is frozen on every rank.
};

struct GlobalLayout {
  std::vector<std::string> names;
  std::vector<ShardGroup> shard_groups;
  std::vector<Tie> ties;
};

using NameSet = std::set<std::string, std::less<>>;

// `differing` has the names whose copies are known to differ. Fails if ranks disagree on
// what a name stands for, or if its shards leave a gap or overlap.
GlobalLayout merge_descriptions(const Descriptions& descriptions, const NameSet& differing);

}  // namespace shardkeep
