// The choice of the step to restore, among those in memory and in storage. One rank makes it.
#pragma once

#include <set>

#include "staging/inventory.h"

namespace shardkeep {

struct Candidate {
  int64_t step = 0;
  native::Attempt attempt;   // All zeros if the manifest cannot be read.
  bool in_memory = false;    // All of it, for every rank. Otherwise its folder is to be opened.
  bool stored = false;       // Its folder has this very attempt.
  std::string damaged_copy;  // If it is in memory: what is wrong with its folder, if anything.
  // Set if its weights have NaN or Inf: the name of one, where that is known.
  std::optional<std::string> non_finite;
  std::string skipped;  // Which later step is not chosen for that reason, in words.

  std::string encode() const;
  static Candidate decode(std::string_view bytes);
};

struct RestoreTarget {
  std::optional<int64_t> step;  // Otherwise the newest finite one, if any is.
  std::set<int64_t> damaged;    // Steps whose folders have been found damaged.
  // By step: what node-local folders are known to lack.
  std::map<int64_t, std::string> missing_files;
};

// `memory` has the valid attempts, newest first, of which `generation` says which may be used
// without a commit. Nothing if there is no step, which is for the caller to judge.
std::optional<Candidate> choose_step(const std::shared_ptr<Store>& store, const std::string& run,
                                     const RestoreTarget& wanted,
                                     const std::vector<HeldAttempt>& memory,
                                     const Generation& generation);

// Fails unless a run with no step to restore is a new one.
void check_is_new(Store& store, const std::string& run);

// Fails, saying which steps there are instead of `step`.
[[noreturn]] void fail_no_such_step(Store& store, const std::string& run, int64_t step);

}  // namespace shardkeep
