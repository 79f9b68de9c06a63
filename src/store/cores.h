// How much of the processor this process may use.
#pragma once

#include <optional>
#include <string>

namespace shardkeep {

// A number of cores, which all processes with the same `holder` share.
struct CoreLimit {
  double cores = 0;
  std::string holder;
};

// The cores that this process may run on.
CoreLimit affinity_limit();

// The tightest quota of its cgroup and of those above it, in version 1 or 2. `root` stands for "/".
std::optional<CoreLimit> quota_limit(const std::string& root = "");

}  // namespace shardkeep
