// Deletes the steps that a policy lets go. It deletes only files with Shardkeep's names.
#pragma once

#include "run/generation.h"
#include "run/persist.h"
#include "run/policy.h"

namespace shardkeep {

// Deletes steps for as long as the run's generation is the one that it was at the start. After a
// restore, what was decided before it may be wrong.
class Pruner {
 public:
  Pruner(Store& store, std::string run);

  // Spares the files of attempts that may yet commit: inherited ones, and those after `last`.
  // Returns false, and deletes nothing, if the step is being read, or has been committed meanwhile.
  bool remove(const native::StepFolder& step, const std::optional<native::Attempt>& last) const;
  // Removes, from a committed step, the files that its manifest does not refer to.
  void tidy(const std::string& folder) const;
  // Removes what the attempts of `dead` have left in the run, if they can no longer commit.
  void sweep(const Generation& dead) const;

 private:
  void check_generation() const;
  bool may_commit(const native::Attempt& attempt) const;

  Store& store_;
  std::string run_;
  std::optional<Generation> generation_;
};

// Deletes the non-finite steps that earlier restores have left behind, unless the policy keeps all
// steps or their numbers. A job that meets the same NaN after each restart would fill the disk.
void prune_non_finite(Store& store, const std::string& run, const Retention& retention);

// To be called once `committed` is durable. Deletes the steps that the policy lets go, and what
// failed attempts at earlier steps left. Returns why some may have stayed that should go; empty if
// none has. It never fails, since the next commit tries again.
std::string prune(Store& store, const SaveAttempt& committed, const Retention& retention);

}  // namespace shardkeep
