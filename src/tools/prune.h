// Applies a retention policy to a run by hand. It is safe beside a live job.
#pragma once

#include "run/retention.h"

namespace shardkeep {

struct PruneOptions {
  Retention retention;
  bool delete_quarantined = false;  // Also deletes quarantined and superseded steps.
  bool dry_run = false;
};

// Returns a decision for each step, in rising order. A step that is being read stays, and its
// decision says so.
std::vector<RetentionDecision> prune_run(Store& store, const std::string& run,
                                         const PruneOptions& options);

}  // namespace shardkeep
