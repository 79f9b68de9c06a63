// What the ranks of a job have in memory between them.
#pragma once

#include "comm/collectives.h"
#include "node/slot.h"

namespace shardkeep {

// One attempt. It is the same on all ranks.
struct HeldAttempt {
  SaveAttempt target;
  std::vector<bool>
      ranks;  // Of the job that saved it: those with a whole slot or replica, on any node.
  std::vector<bool> originals;  // Those with a whole slot.
  bool is_readable = false;     // Every rank can read all of it from memory.
  bool committed = false;       // As far as a slot knows.
  bool failed = false;          // To be persisted, on some node.
  std::optional<int> damaged_rank;
  bool is_non_finite = false;
  std::string non_finite;  // The name of such a weight, unless its slot is gone.

  bool is_complete() const { return std::ranges::find(ranks, false) == ranks.end(); }
  bool needs_replicas() const { return is_complete() && originals != ranks; }
};

// Collective. Newest first. Of two attempts at one step, that of `job` is the newer.
std::vector<HeldAttempt> take_inventory(Group& group, const std::string& run, const Slots& visible,
                                        uint64_t job, const Phase& phase);

// From messages that are lists of receipts. It has no rank if they have none.
native::Manifest join_sent_receipts(const std::vector<Collapsed>& messages);

// The whole snapshots of `attempt` among `slots`.
std::vector<SlotView> complete_slots_of(const Slots& slots, const native::Attempt& attempt,
                                        Replicas replicas = Replicas::kNo);

}  // namespace shardkeep
