// The files of one attempt, wherever in the job they are. A rank reads each from the nearest place:
// its machine's memory, its node-local folder, another rank's memory or folder, shared storage.
#pragma once

#include "catalog/checkpoint.h"
#include "comm/collectives.h"
#include "node/slot_store.h"

namespace shardkeep {

class SnapshotLocator {
 public:
  struct Places {
    native::Attempt attempt;
    std::vector<SlotView> own;      // Complete slots, which this rank serves.
    std::vector<SlotView> visible;  // With those of its neighbours.
    std::shared_ptr<Store> store;   // Null if storage is not to be read.
    std::string folder;
    bool is_spread = false;  // The folder may have only some ranks' files.
  };

  // Collective. `group` must outlive it.
  SnapshotLocator(const Places& where, Group& group, const Phase& phase);

  // For all collectives, from now until no rank reads any more.
  Group& group() const { return *group_; }
  const std::shared_ptr<Files>& files() const { return files_; }
  const Traffic& traffic() const { return *traffic_; }

  // For an attempt that is all in memory.
  Checkpoint open_from_memory() const;

 private:
  Group* group_;
  std::shared_ptr<Traffic> traffic_ = std::make_shared<Traffic>();
  std::shared_ptr<Files> files_;
  std::vector<Collapsed> receipts_;
};

}  // namespace shardkeep
