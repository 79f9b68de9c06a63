// Takes steps out of a run without deleting them: by a new name, or by a mark.
#pragma once

#include "native/run.h"

namespace shardkeep {

enum class QuarantineReason : uint8_t { kDamaged, kSuperseded };

// Renames a step's folder, durably, as to "damaged-step-000000120". Returns the new path.
std::string quarantine(Store& store, const std::string& folder, QuarantineReason why);

struct QuarantinedStep {
  int64_t step = 0;
  QuarantineReason why = QuarantineReason::kDamaged;
  std::string path;
};

// By rising step.
std::vector<QuarantinedStep> list_quarantined(Store& store, const std::string& run);

// Makes `step` the run's newest: the committed steps after it are superseded, and it is not. They
// stay where they are. The newest is marked last, so a crash before the end leaves it the newest.
// Returns the steps that this has superseded.
std::vector<int64_t> make_newest(Store& store, const std::string& run, int64_t step);

}  // namespace shardkeep
