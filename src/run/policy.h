// Which steps of a run its retention policy keeps. Nothing here changes storage.
#pragma once

#include "native/run.h"

namespace shardkeep {

struct Best {
  std::string metric;
  int64_t count = 1;
  bool highest = false;
};

// A step stays if any rule keeps it. With no rule, all do; with any, at least the newest.
struct Retention {
  std::optional<int64_t> keep;        // The newest so many steps.
  std::optional<int64_t> keep_every;  // The multiples of this.
  std::optional<Best> best;

  bool has_rule() const { return keep || keep_every || best; }
  // Fails on a count that is not positive.
  void check() const;
  // "keep=3, keep_every=1000".
  std::string text() const;
};

struct RetentionDecision {
  native::StepFolder step;
  bool stays = true;
  std::string reason;
  bool is_in_doubt = false;  // It stays because what would decide is not known.
};

// Decides on each step's folder, newest first. A step goes only if all that decides it was read.
std::vector<RetentionDecision> rule(Store& store, const std::string& run,
                                    const Retention& retention);

// The one of the `earlier` steps that retention is most certain to keep beside a new step. Null if
// it will keep none. They are in rising order, committed, and not superseded.
const native::StepFolder* surest_to_stay(Store& store, std::span<const native::StepFolder> earlier,
                                         const Retention& retention, bool new_is_rescued);

}  // namespace shardkeep
