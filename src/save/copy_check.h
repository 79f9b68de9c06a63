// The check that the copies of a replicated tensor or value are the same on all ranks.
#pragma once

#include "comm/collectives.h"
#include "engine/io_options.h"
#include "plan/write_plan.h"

namespace shardkeep {

// A plan, and where its names are in this rank's state.
struct BoundPlan {
  static constexpr uint32_t kAbsent = UINT32_MAX;
  WritePlan plan;
  std::vector<uint32_t> entry_of;  // By position in the index.
  // Some rank has a device, so all take the digest that a device can, and not the faster checksum.
  bool has_device = false;
};

// How much of the replicated tensors is compared. Values, small tensors and the plan's
// `always_compared` are never sampled.
struct Sampling {
  bool full = true;
  uint64_t round = 0;  // Otherwise picks one window of each tensor; rounds in a row cover it all.
};

// This rank's term for each name of the index that is stored once. Summed over the ranks, a name's
// terms are zero unless its copies differ.
std::vector<uint64_t> copy_terms(const BoundPlan& bound, const State& state, Sampling sampling,
                                 const IoOptions& io);

// Collective, for when the terms did not sum to zero. Returns the names that differ. At a job's
// first save, it fails if one that is not expected to differ does so by more than rounding.
NameSet find_differing(Group& group, const BoundPlan& bound, const State& state,
                       std::vector<uint64_t> terms, bool is_first_save, const Phase& phase);

// Collective. Takes out of `differing` the names whose copies are equal again, and returns whether
// there were any.
bool forget_equal(Group& group, const BoundPlan& bound, const State& state, NameSet& differing,
                  const IoOptions& io, const Phase& phase);

}  // namespace shardkeep
