// What a rank has taken from a step: the ground on which its job may go on in that run.
#pragma once

#include <map>

#include "checkpoint/load.h"

namespace shardkeep {

struct Baseline {
  // The hashes of the names of tensors, and what is stored under each.
  using Tensors = std::vector<std::pair<uint64_t, std::shared_ptr<const Spec>>>;

  std::string identity;                   // Of the step.
  std::map<std::string, Tensors> loaded;  // By top-level key.
};

// A key counts as loaded unless most of what is stored under it was left unused.
Baseline baseline_of(const Checkpoint& checkpoint, const std::vector<std::string>& keys,
                     const Loaded& loaded);

// The process remembers its last few loads, since a job may read its newest step with `sk.load`.
void remember_load(const Checkpoint& checkpoint, const std::vector<std::string>& keys,
                   const Loaded& loaded);
// Adds what they have taken from the step of `baseline.identity`.
void add_remembered_loads(Baseline& baseline);

}  // namespace shardkeep
