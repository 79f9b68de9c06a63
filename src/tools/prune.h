// Applies a retention policy to a run by hand. It is safe beside a live job.
#pragma once

#include "run/retention.h"

namespace shardkeep {

struct PruneOptions {
  Retention retention;
  bool delete_quarantined =
      false;  // Also deletes the steps that are superseded, or were found damaged.
  bool dry_run = false;
};

// By rising step. A step that is being read stays, and its ruling says so.
std::vector<RetentionDecision> prune_run(Store& store, const std::string& run,
                                         const PruneOptions& options);

}  // namespace shardkeep
