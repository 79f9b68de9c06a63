// The start of every save: the ranks agree on it, and plan anew only if a layout has changed.
#pragma once

#include "engine/live_fill.h"
#include "native/rank_layout.h"
#include "save/copy_check.h"

namespace shardkeep {

// All that a rank needs to write any state of one layout.
struct LocalSavePlan {
  BoundPlan bound;
  native::RankLayout layout;
  std::string index;  // As it is stored.

  // The state must have the layout for which this was made, and outlive the result.
  LiveFill fill_of(const Image& image, const State& state) const;
  std::string values_of(const State& state) const;
};

// Gives the state to save. It is called inside the operation, so that its failure on one rank is
// an error on all.
using StateSource = std::function<const State&()>;

// Collective.
Descriptions gather_descriptions(Group& group, const Description& own, const std::string& phase);

// What a rank says at the start of a save. In a result, what any rank has said.
struct SaveFlags {
  bool objection = false;  // Nothing is to be saved.
  bool busy = false;       // It would sooner skip this save than wait for a slot.
  bool stop = false;       // The job is to stop after this save, which is then never skipped.
  bool copying = false;    // It is not done with the replicas of the last snapshot.
  bool unsealed = false;   // It has no save that waits for its commit to node-local folders.
  bool persist = false;    // The save is to be written to storage.
  bool diverged = false;   // Its part of the last snapshot has weights that are not finite.
};

class SavePlanner {
 public:
  struct Result {
    const State* state = nullptr;
    std::shared_ptr<const LocalSavePlan> local_plan;  // Null if nothing is to be saved.
    bool histories_differ = false;
    SaveFlags flags;
  };

  // Collective: one of constant size, unless a layout changed or copies differ. If any rank's
  // ballot has `persist`, replicated tensors are compared in full. `source` may still change
  // `flags`. `history` is whatever the caller counts on being the same on all ranks, which an
  // interrupt on one of them can upset.
  Result reach(Group& group, const std::string& phase, const StateSource& source,
               const IoOptions& io, const SaveFlags& flags = {}, std::string_view history = {});

 private:
  bool review_copies(Group& group, const std::string& phase, const State& state,
                     std::vector<uint64_t> terms, uint64_t sum, uint64_t persisting,
                     const IoOptions& io);
  std::shared_ptr<const LocalSavePlan> plan(Group& group, const std::string& phase,
                                            const State& state, const Description& description,
                                            const IoOptions& io);

  Description description_;
  std::shared_ptr<const LocalSavePlan> local_plan_;
  NameSet differing_;  // Each holder stores its copy of these.
  bool is_first_save_ = true;
  uint64_t round_ = 0;
};

}  // namespace shardkeep
