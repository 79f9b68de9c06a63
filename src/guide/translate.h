// Applies the rename rules of a guide to whole tensors, in either direction.
#pragma once

#include "engine/derived.h"
#include "guide/guide.h"
#include "guide/regroup.h"
#include "guide/warnings.h"

namespace shardkeep {

// How many more of the parameters the left sides of the renames match than the right sides do.
int64_t leaning_left(const std::vector<Entry>& entries, const Guide& guide);

// A parameter that no rule matches keeps its name, or is an error if the guide has namings.
std::vector<Entry> translate(const std::vector<Entry>& entries, const Guide& guide,
                             Direction direction, Deriver& deriver, GuideWarnings& warnings);

}  // namespace shardkeep
