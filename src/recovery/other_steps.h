// What a restore does about the steps of a run other than the one that it has loaded.
#pragma once

#include "job/context.h"
#include "staging/inventory.h"

namespace shardkeep {

// Collective. A step that cannot be quarantined is only a warning.
void quarantine_damaged(const JobContext& job, const std::set<int64_t>& damaged, int64_t restored,
                        const Phase& phase);

// Quarantines the earlier steps that retention would keep, but of which files are missing. It sees
// only one node-local folder, and would keep such a step in place of one that can be loaded.
void quarantine_incomplete_best(const JobContext& job,
                                const std::map<int64_t, std::string>& missing_files,
                                int64_t restored);

// Collective. Marks the steps after `restored` as superseded, and logs that. With `warns`, the user
// is told too.
void supersede_later(const JobContext& job, int64_t restored, bool warns, const Phase& phase);

// These two say why later steps were skipped. The second also quarantines links to nothing, so that
// those steps can be saved again.
void warn_of_partial_snapshots(const JobContext& job, const std::vector<HeldAttempt>& memory,
                               const Generation& generation, int64_t restored);
void warn_of_unusable_folders(const JobContext& job, int64_t restored);

}  // namespace shardkeep
