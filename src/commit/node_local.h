// Commits to node-local folders. Agents only seal their parts there, as none sees the others'.
// Trainers then find out together what is whole, and each folder gets the manifest.
#pragma once

#include <deque>
#include <future>

#include "commit/survey.h"
#include "job/options.h"
#include "job/storage_domain.h"
#include "staging/persist_future.h"

namespace shardkeep {

// How node-local folders stand once they agree.
struct Reconciled {
  std::map<int64_t, std::string> lacks;    // What is missing of a committed step.
  std::vector<native::Attempt> undecided;  // A machine that is away may have the rest.
  bool has_steps = false;
};

// It does nothing unless the job has `node_local`. Calls that take a phase are collective.
class Committer {
 public:
  // The references must outlive it.
  Committer(std::shared_ptr<Store> store, Group& group, const CheckpointerOptions& options,
            StorageDomain domain)
      : store_(std::move(store)), group_(group), options_(options), domain_(domain) {}

  // For each persistent save.
  void expect(std::shared_ptr<PersistFuture> future);
  // Whether `advance` would have something to do, if this is so on all ranks.
  bool is_due() const;
  bool has_failed();
  // Commits the saves that all ranks have sealed, and applies retention, in the background.
  // Fails if the folders no longer have all of one.
  void advance(const Generation& generation, const std::string& phase);
  // Returns once the same is done, and raises its failure.
  void finish(const Generation& generation, const std::string& phase);
  // The same for one attempt that has been sealed. Returns whether it is committed.
  bool commit(const SaveAttempt& target, const std::string& phase);

  // Gives every folder the manifests and marks that any has, so that one can speak for all.
  Reconciled reconcile(const Generation& generation, const std::string& phase);

 private:
  std::vector<StepState> start(int64_t first, int64_t last, const Generation& generation,
                               const std::string& phase);
  std::vector<int64_t> take_sealed(int64_t last, const std::string& phase);
  void await();

  std::shared_ptr<Store> store_;
  Group& group_;
  const CheckpointerOptions& options_;
  StorageDomain domain_;
  std::deque<std::shared_ptr<PersistFuture>> futures_;
  std::shared_future<std::string> work_;  // Gives the failure of retention, if any.
};

}  // namespace shardkeep
