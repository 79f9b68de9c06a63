// Joins the shards that the model-parallel ranks of a job have saved into whole tensors.
#pragma once

#include "engine/derived.h"
#include "guide/guide.h"
#include "guide/warnings.h"

namespace shardkeep {

// An unused second copy of a tensor. The tensor, cast to the copy's dtype, must equal it.
struct SecondCopy {
  std::string name;
  Item item;
  Item copy;
};

struct Shards {
  struct Rank {
    int tp = 0;
    int stage = 0;  // In the order of the layers, so that a virtual stage counts as one.
    int ep = 0;
    std::vector<Entry> entries;  // Under the rank's own names, with its own shapes.
    // Set if this rank's weights are identical to another tensor-parallel rank's: a clause for a
    // message that says so.
    std::string sameness;
  };
  int tp = 1;
  std::vector<Rank> ranks;  // By stage, then by ep, then by tp. None is missing.

  // Weights that are stored whole, for which the ranks have only stand-ins, or nothing.
  std::vector<Entry> whole;

  // The models' parameters, under the ranks' own names.
  std::vector<std::string> parameters() const;
};

// Anything that is neither a parameter nor optimizer state comes from the first rank. A tensor for
// which no rule says how its shards fit is left out. Copies are compared when they are read;
// `copies` gets those that are never read.
std::vector<Entry> join(const Shards& shards, const Guide& guide, Deriver& deriver,
                        GuideWarnings& warnings, std::vector<SecondCopy>& copies);

}  // namespace shardkeep
