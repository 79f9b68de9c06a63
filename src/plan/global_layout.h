// All ranks' descriptions, merged: each name once, with who holds what of it.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "plan/description.h"
#include "plan/held_region.h"

namespace shardkeep {

// Entries that the same ranks hold in the same way, so that they are checked and planned as one.
// The regions of a shared cohort tile it, and so do those of one whose copies are all kept.
// Otherwise there is one region, of which each holder has its own, and a name is in one cohort for
// each spec that ranks gave it.
struct ShardGroup {
  Spec spec;
  bool may_differ = false;  // It is expected to, but is stored once until it is seen to.
  std::vector<uint32_t> members;
  std::vector<HeldRegion> regions;
  bool is_frozen = false;  // On every rank.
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
