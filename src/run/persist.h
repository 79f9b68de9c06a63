// Takes snapshots to storage and commits them, with no collective: through storage alone.
// Nothing here needs the trainers to be alive, and each call may be repeated after a crash.
#pragma once

#include "native/writer.h"
#include "run/policy.h"

namespace shardkeep {

// One attempt at one step of a run.
struct SaveAttempt {
  std::string run;
  native::Attempt attempt;
  int64_t step = 0;
  int world_size = 1;
  Replace replace = Replace::kNo;
  native::Metrics metrics;
  std::string guide;
  bool node_local = false;  // Its ranks have several folders, so agents only seal it.
  std::string mount;        // Where the run's file system was mounted when the job opened it.

  std::string folder() const { return join_path(run, native::step_folder_name(step)); }
};

// What a receipt says of a rank's snapshot, beside its files.
struct Marks {
  bool rescued = false;
  std::string non_finite;  // The name of a weight that has NaN or Inf.
};

// The receipt of one rank's files. `index` is needed only for a node-local folder.
native::Manifest receipt_for(const SaveAttempt& target, native::RankRecord record,
                             const Marks& marks = {}, std::string_view index = {});

// Joins the receipts of one attempt into a manifest, which has each of their ranks once.
native::Manifest join_receipts(std::vector<native::Manifest> receipts);

// Called just before a receipt or a manifest appears, which it can prevent by failing.
using Guard = std::function<void()>;

// Runs work that removes an attempt's files, or skips it if a later try may be writing them again.
using Remover = std::function<void(const std::function<void()>&)>;

bool is_committed(Store& store, const SaveAttempt& target);

// Fails unless the run is in its place, and lets this attempt commit.
void check_admitted(Store& store, const SaveAttempt& target);

// Writes a commit into the run's log.
void record_commit(Store& store, const std::string& run, const native::Manifest& manifest);

// Whether the run has a commit beside which this attempt would never be restored. A later step
// with weights that are not finite is none.
bool is_overtaken(Store& store, const SaveAttempt& target);

// Writes a rank's files and then its receipt, unless that has been done. If it fails, a marker
// tells the other ranks. `inspect` is called between the two, and is a Guard that also gives
// `Marks::non_finite`.
void write_with_receipt(Store& store, const SaveAttempt& target, const Retention& retention,
                        const native::Payload& payload, bool rescued, const IoOptions& io,
                        const std::function<std::string()>& inspect);

// Tells the other ranks that `rank` will not write its receipt. Never fails.
void void_attempt(Store& store, const SaveAttempt& target, int rank, std::string_view reason);

// The same where it may have written one already. Never fails.
void mark_failed(Store& store, const SaveAttempt& target, int rank, std::string_view reason);

// Removes the markers of failures, before all ranks try again.
void clear_markers(Store& store, const SaveAttempt& target);

// Removes what `rank` wrote for an attempt that can never be committed. Never fails.
void discard_own_files(Store& store, const std::string& folder, const native::Attempt& attempt,
                       int rank);

// Removes all of an attempt that the run no longer admits, unless it was committed in time.
void discard_displaced(Store& store, const SaveAttempt& target);

// In rising order.
std::vector<int> ranks_without_receipt(Store& store, const SaveAttempt& target);

struct Commitment {
  std::optional<native::Manifest> manifest;  // If it is committed, and durable.
  bool by_us = false;                        // So the caller is the one to apply retention.
  std::vector<int> missing;                  // The ranks that are still to write.
};

// Looks at the folder once, on behalf of `ranks` that have finished writing, and commits if every
// receipt is there. Fails if any rank has failed, and then takes the files of `ranks` back where
// that is safe. But with `may_retry`, a rank that has failed is only missing.
Commitment try_commit(Store& store, const SaveAttempt& target, std::span<const int> ranks,
                      bool may_retry, const Guard& guard, const Remover& remover);

}  // namespace shardkeep
