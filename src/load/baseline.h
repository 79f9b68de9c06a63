// What a rank has loaded from a step. That decides what its job may go on to save in that run.
#pragma once

#include <map>
#include <unordered_set>

#include "load/load.h"

namespace shardkeep {

struct Baseline {
  // What is stored under a top-level key of which anything was loaded. Names are hashed.
  struct Key {
    // Shapes are copied, since an item's Spec keeps its checkpoint's files and slots open.
    std::vector<std::pair<uint64_t, Dims>> tensors;
    std::unordered_set<uint64_t> unloaded;  // Tensors and values.
  };

  std::string identity;  // Of the step.
  std::map<std::string, Key, std::less<>> loaded;
};

// `stored` is all of the step, if `checkpoint` is only a selection from it.
Baseline baseline_of(const Checkpoint& checkpoint, const std::vector<std::string>& keys,
                     const Loaded& loaded, const Catalog* stored = nullptr);

// The process remembers its last few loads, since a job may read its newest step with `sk.load`.
void remember_load(Baseline baseline);
// Adds what they have taken from the step of `baseline.identity`.
void add_remembered_loads(Baseline& baseline);

}  // namespace shardkeep
