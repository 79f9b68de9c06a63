// All that one rank's Checkpointer has, for the parts that it is made of.
#pragma once

#include "checkpoint/backlog.h"
#include "checkpoint/continuity.h"
#include "checkpoint/ledger.h"
#include "checkpoint/peers/committer.h"
#include "checkpoint/peers/replicator.h"
#include "checkpoint/slot_pool.h"
#include "checkpoint/tenure.h"
#include "run/events.h"
#include "store/retrying.h"

namespace shardkeep {

struct Rank {
  // Collective.
  Rank(const std::shared_ptr<Store>& its_store, std::shared_ptr<Group> its_group,
       CheckpointerOptions its_options, Neighbours neighbours, std::string_view memory,
       const std::string& phase)
      : store(retrying_store(its_store, its_options.terms.timeout)),
        group(std::move(its_group)),
        options(std::move(its_options)),
        disk(find_disk(*store, options.folder, options.node_local, *group, phase)),
        tenure(store, *group, options, disk, neighbours.place == 0),
        pool(its_store, options, neighbours),
        replicator(*group, options, memory, neighbours.place, phase),
        committer(store, *group, options, disk),
        backlog(options.log),
        continuity(*store, *group, options) {}

  // The last snapshot that all ranks are taken to have. Its slots are kept.
  struct Newest {
    Target target;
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
    if (disk.leads) record_event_briefly(store, options.folder, event);
  }

  const std::shared_ptr<Store> store;
  const std::shared_ptr<Group> group;
  const CheckpointerOptions options;
  const Disk disk;
  Tenure tenure;
  SlotPool pool;
  Replicator replicator;
  Committer committer;
  Backlog backlog;
  Ledger ledger;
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
