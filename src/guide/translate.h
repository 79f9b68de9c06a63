// Applies the rename rules of a guide to whole tensors, in either direction.
#pragma once

#include "engine/derived.h"
#include "guide/guide.h"
#include "guide/regroup.h"
#include "guide/warnings.h"

namespace shardkeep {

// How many more of the parameters the left sides of the renames match than the right sides do.
int64_t leaning_left(const std::vector<Entry>& entries, const Guide& guide);

// A name, and an index along the first dimensions of its tensor.
struct IndexedName {
  std::string name;
  Dims index;
};

// Applies the aliases and the first rename that matches, if that has one name on each side. The
// rule takes the numbers that only its right side has from the index, and puts those that only its
// left side has in front of it.
IndexedName renamed(const Guide& guide, IndexedName given);

// A parameter that no rule matches keeps its name, or is an error if the guide has namings.
std::vector<Entry> translate(const std::vector<Entry>& entries, const Guide& guide,
                             Direction direction, Deriver& deriver, GuideWarnings& warnings);

}  // namespace shardkeep
