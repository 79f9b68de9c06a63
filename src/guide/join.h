// Puts what the model-parallel ranks of a job have saved together, as whole tensors.
#pragma once

#include "engine/derived.h"
#include "guide/guide.h"
#include "guide/warnings.h"

namespace shardkeep {

// A second copy of a tensor, which is not used, but must equal it once it is cast to the copy's
// dtype.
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
    // Set, as a clause for a message, if it has all of another tensor-parallel rank's very weights.
    std::string sameness;
  };
  int tp = 1;
  std::vector<Rank> ranks;  // By stage, then by ep, then by tp. None is missing.

  // Weights that are stored whole, for which the ranks have only stand-ins, or nothing.
  std::vector<Entry> whole;

  // Of the models, under the ranks' own names.
  std::vector<std::string> parameters() const;
};

// What is no parameter and no slot is the first rank's. A tensor for which no rule says how its
// shards fit is left out. Copies are compared when they are read; `copies` gets those that are not.
std::vector<Entry> join(const Shards& shards, const Guide& guide, Deriver& deriver,
                        GuideWarnings& warnings, std::vector<SecondCopy>& copies);

}  // namespace shardkeep
