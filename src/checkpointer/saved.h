// What became of a save, and what the log says of it.
#pragma once

#include "job/context.h"
#include "save/overlap.h"
#include "staging/persist_future.h"

namespace shardkeep {

// What became of one call of `save`.
struct Saved {
  int64_t step = 0;
  bool skipped = false;                   // On all ranks, for the budget or for want of a slot.
  bool stop = false;                      // Some rank has been asked to stop.
  int64_t bytes = 0;                      // That this rank copied.
  double stall_seconds = 0;               // The whole call.
  double wait_seconds = 0;                // Of that, for a free slot.
  double setup_seconds = 0;               // For what later saves need not do again.
  double snapshot_seconds = 0;            // And for the copy.
  std::shared_ptr<PersistFuture> future;  // Null for a save to memory only.
  std::shared_ptr<Overlap> overlap;       // Null unless the copy goes on after the call.
};

// Logs each save, and warns once of what the user had better change.
class Reporter {
 public:
  // `job` must outlive it.
  explicit Reporter(const JobContext& job)
      : options_(job.options), is_first_(job.group.rank() == 0) {}
  void report(const Saved& saved, const SaveOptions& options);

 private:
  const CheckpointerOptions& options_;
  bool is_first_;
  bool told_of_wait_ = false;
  bool told_of_metric_ = false;
};

}  // namespace shardkeep
