// A run's folder in the shared memory of one machine: its slots, and its agent's lock and socket.
#pragma once

#include <map>

#include "base/mutex.h"
#include "node/slot.h"
#include "store/socket.h"

namespace shardkeep {

// Thread-safe.
class Node {
 public:
  // The folder for a run, by the run's canonical path.
  static std::string path_for(const std::string& shared_memory, const std::string& run);
  // The folders of all of the user's runs.
  static std::vector<std::string> all_paths(const std::string& shared_memory);

  explicit Node(std::unique_ptr<SharedFolder> folder)
      : folder_(std::move(folder)), frozen_(std::make_shared<FrozenFiles>(folder_)) {}

  const std::string& path() const { return folder_->path(); }
  bool is_removed() const { return folder_->is_removed(); }
  // Stops using the folder, and removes it unless it has a slot or another process uses it. Returns
  // whether it is gone.
  bool dissolve() const;

  // A new slot, which the caller owns. `place` is its rank's number among those of the machine.
  std::shared_ptr<Slot> create(int place, int64_t size, const Backing& backing = {}) const;
  FrozenFiles& frozen() const { return *frozen_; }
  // Takes over this place's share of the slots that are there, apart from `own`, and their frozen
  // files. Fails if a live job has any of them, and with a TransientError if one is being
  // inspected.
  Slots adopt(int place, int places, const Slots& own, Seconds timeout) const;
  // Only the slot's owner may call it.
  void remove(const Slot& slot) const;
  // Removes the slots that have no owner and are not pending. Returns their size.
  int64_t remove_orphans(const Slots& slots);
  // Removes the files of dead trainers that are unfinished, or that no slot refers to. The caller
  // must own none.
  void remove_leftovers();

  // The slots that are there now, whoever owns them. Each stays mapped from one call to the
  // next. One that was removed behind its owner's back is listed for as long as it has that owner.
  Slots slots();

  // Makes the caller the one agent, for as long as the result lives. Null if another is.
  std::unique_ptr<SharedFile> try_become_agent(const std::string& run) const;
  Listener listen() const;
  // Nothing if no agent is running.
  std::optional<Connection> connect() const;
  // The run's path, as the last agent or a slot has recorded it. Empty if none has.
  std::string run();

 private:
  std::shared_ptr<Slot> open_slot(const std::string& name) const;

  std::shared_ptr<SharedFolder> folder_;
  std::shared_ptr<FrozenFiles> frozen_;
  Mutex mutex_;
  std::map<std::string, std::shared_ptr<Slot>> mapped_ SK_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
