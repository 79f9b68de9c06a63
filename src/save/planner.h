// The start of every save: the ranks agree on it, and plan anew only if a layout has changed.
#pragma once

#include "engine/live_fill.h"
#include "native/rank_layout.h"
#include "save/copy_check.h"

namespace shardkeep {

// All that a rank needs in order to write any state that has one layout.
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
Descriptions gather_descriptions(Group& group, const Description& own, const Phase& phase);

// What a rank says at the start of a save. In a result, each is yes if any rank has said so.
struct SaveFlags {
  Vote has_failure;      // An earlier save has failed, so nothing is to be saved.
  Vote wants_to_skip;    // It would sooner skip this save than wait for a slot.
  Vote stops;            // The job is to stop after this save, which is then never skipped.
  Vote replicas_behind;  // It is not done with the replicas of the last snapshot.
  Vote no_commit_due;    // It has no sealed save that waits for the ranks to commit it.
  Vote persists;         // The save is to be written to storage.
  Vote has_diverged;     // Its part of the last snapshot has weights that are not finite.
};

// What a rank brings to a save.
struct SaveProposal {
  const State* state = nullptr;
  std::optional<Error> problem;  // Why there is no state. It is raised on all ranks.
  SaveFlags flags;
  std::string fingerprint;  // Whatever the caller counts on being the same on all ranks.
};

class SavePlanner {
 public:
  struct Result {
    const State* state = nullptr;
    std::shared_ptr<const LocalSavePlan> local_plan;  // Null if nothing is to be saved.
    bool fingerprints_differ = false;
    SaveFlags flags;
  };

  // Collective: one of constant size, unless a layout changed or copies differ. If any rank
  // persists, replicated tensors are compared in full, and otherwise by samples.
  Result agree_on(const SaveProposal& own, Group& group, const Phase& phase, const IoOptions& io);

 private:
  bool review_copies(Group& group, const Phase& phase, const State& state,
                     std::vector<uint64_t> terms, uint64_t sum, uint64_t persisting,
                     const IoOptions& io);
  std::shared_ptr<const LocalSavePlan> plan(Group& group, const Phase& phase, const State& state,
                                            const Description& description, const IoOptions& io);

  Description description_;
  std::shared_ptr<const LocalSavePlan> local_plan_;
  NameSet differing_;  // Each holder stores its copy of these.
  bool is_first_save_ = true;
  uint64_t round_ = 0;
};

}  // namespace shardkeep
