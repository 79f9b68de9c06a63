// All that one rank's Checkpointer has, for the parts that it is made of.
#pragma once

#include "commit/node_local.h"
#include "recovery/continuity.h"
#include "recovery/run_lease.h"
#include "recovery/step_cache.h"
#include "run/events.h"
#include "staging/pending_saves.h"
#include "staging/replicator.h"
#include "staging/slot_pool.h"
#include "store/retrying.h"

namespace shardkeep {

struct Rank {
  // Collective.
  Rank(const std::shared_ptr<Store>& its_store, std::shared_ptr<Group> its_group,
       CheckpointerOptions its_options, Neighbours neighbours, std::string_view memory,
       const std::string& phase)
      : store(retrying_store(its_store, its_options.policy.timeout)),
        group(std::move(its_group)),
        options(std::move(its_options)),
        domain(find_storage_domain(*store, options.folder, options.node_local, *group, phase)),
        lease(store, *group, options, domain, neighbours.place == 0),
        pool(its_store, options, neighbours),
        replicator(*group, options, memory, neighbours.place, phase),
        committer(store, *group, options, domain),
        pending(options.log),
        continuity(*store, *group, options) {}

  // The last snapshot that all ranks are taken to have. Its slots are kept.
  struct Newest {
    SaveAttempt target;
    bool requested = false;  // By this job, so the user hears if it fails.
    bool needs_replicas = false;
    bool is_non_finite = false;  // And all ranks know that.
  };
  void set_newest(std::optional<Newest> snapshot) {
    newest = std::move(snapshot);
    pool.keep(newest ? std::optional(newest->target.attempt) : std::nullopt);
  }
  // Writes into the run's log, once for each folder.
  void record(const Event& event) const {
    if (domain.leads) record_event_briefly(store, options.folder, event);
  }

  const std::shared_ptr<Store> store;
  const std::shared_ptr<Group> group;
  const CheckpointerOptions options;
  const StorageDomain domain;
  RunLease lease;
  SlotPool pool;
  Replicator replicator;
  Committer committer;
  PendingSaves pending;
  StepCache steps;
  Continuity continuity;
  std::optional<Newest> newest;
  // It has begun to take over from a dead job, and failed. Its slots may have that job's last step.
  bool holds_inheritance = false;
  Background background;  // Last, as its jobs use the others.
};

// Collective. Checks the options, and settles what the ranks share.
std::unique_ptr<Rank> make_rank(const std::shared_ptr<Store>& store, std::shared_ptr<Group> group,
                                CheckpointerOptions options);

}  // namespace shardkeep
