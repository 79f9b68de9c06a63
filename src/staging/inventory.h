// Which snapshots the machines of a job have in memory, taken together.
#pragma once

#include "comm/collectives.h"
#include "node/slot.h"

namespace shardkeep {

// What memory has of one attempt. All ranks get the same.
struct HeldAttempt {
  SaveAttempt target;
  // By rank of the job that saved it: whether any node has a complete slot or replica.
  std::vector<bool> ranks;
  std::vector<bool> originals;  // The same, without replicas.
  bool is_readable = false;     // Every rank can read all of it from memory.
  bool committed = false;       // Some slot says that it is committed.
  bool failed = false;          // Persisting it has failed on some node.
  std::optional<int> damaged_rank;
  bool is_non_finite = false;
  std::string non_finite;  // The name of such a weight, unless its slot is gone.

  bool is_complete() const { return std::ranges::find(ranks, false) == ranks.end(); }
  bool needs_replicas() const { return is_complete() && originals != ranks; }
};

// Collective. Newest first. Of two attempts at one step, that of `job` is the newer.
std::vector<HeldAttempt> take_inventory(Group& group, const std::string& run, const Slots& visible,
                                        uint64_t job, const Phase& phase);

// Joins the receipts that ranks have sent as lists. With no receipt, the result has no rank.
native::Manifest join_sent_receipts(const std::vector<Collapsed>& messages);

// The complete snapshots of `attempt` among `slots`.
std::vector<SlotView> complete_slots_of(const Slots& slots, const native::Attempt& attempt,
                                        Replicas replicas = Replicas::kNo);

}  // namespace shardkeep
