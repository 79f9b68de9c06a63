// Takes a step that is in memory to storage while the job waits.
#pragma once

#include "recovery/rank.h"

namespace shardkeep {

// Both are collective, and return once the step is committed.

// Has the agents persist an attempt from the slots that have it, unless it is committed.
void persist_together(Rank& rank, const SaveAttempt& target, bool rescue, const std::string& phase);

// The ranks write it themselves, from replicas where need be, unless it is committed. It becomes an
// attempt of this job, since the agent of a machine that is only cut off may still write the old
// one.
void rewrite_together(Rank& rank, const SaveAttempt& target, bool rescue, const std::string& phase);

// Persists the job's newest snapshot, unless that has been asked for.
void persist_newest(Rank& rank, const std::string& phase);

// The same, as a rescue, for an older one. Does nothing if a rank's slot has been used again.
void rescue_if_in_memory(Rank& rank, Rank::Newest& snapshot, const std::string& phase);

// Not collective. Whether storage has refused this rank's part of the newest snapshot.
bool has_failed_newest(const Rank& rank);

}  // namespace shardkeep
