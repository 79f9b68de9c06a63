// How a job takes a run over from the one before, and finds the step to go on from.
#pragma once

#include "load/load.h"
#include "recovery/rank.h"

namespace shardkeep {

struct Restored {
  Loaded loaded;
  std::string source;  // "memory", "storage", or "memory and storage".
  bool is_finite = true;
};

struct RestoreOptions {
  bool strict = true;
  std::optional<int64_t> step;  // To roll back to.
};

// Both are collective, and need that none of the job's own saves is in flight.

// Nothing, and the state is untouched, on a new run.
std::optional<Restored> restore(Rank& rank, const Receiver& receiver, const RestoreOptions& options,
                                const std::string& phase);

// For a job that saves without restoring: persists what a dead job has left in memory, and begins a
// generation.
void take_over(Rank& rank, const std::string& phase);

}  // namespace shardkeep
