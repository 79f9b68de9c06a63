// Frees the slots that dead jobs have left, without waiting for them to expire.
#pragma once

#include "node/node.h"

namespace shardkeep {

struct Cleaning {
  enum class Result : uint8_t {
    kFreed,
    kInUse,  // By a live job.
    kKept,   // It has a step that could not be persisted, or a replica that may be needed.
  };
  std::string run;
  Result result = Result::kFreed;
  int64_t bytes = 0;
  std::string problem;
};

struct CleanOptions {
  bool force = false;  // Frees even a step that cannot be persisted.
  bool dry_run = false;
  std::function<void()> poll;
};

// First persists the newest complete step, through the node's agent or, if there is none, by
// itself.
Cleaning clean(const std::shared_ptr<Store>& store, Node& node, const CleanOptions& options);

}  // namespace shardkeep
