// The options of a Checkpointer and of its saves.
#pragma once

#include <set>

#include "base/log.h"
#include "guide/numbering.h"
#include "node/slot_header.h"

namespace shardkeep {

// The top-level keys that a job may save without having restored them from its run.
struct Fresh {
  bool all = false;
  std::set<std::string> keys;

  bool has(const std::string& key) const { return all || keys.contains(key); }
};

struct CheckpointerOptions {
  std::string folder;
  PersistPolicy policy;
  IoOptions io;  // `threads` of 0 shares the machine's cores among its ranks.
  std::string shared_memory = "/dev/shm";
  // The most slots of a rank. If unset: two, and a third if saves would wait and there is room.
  std::optional<int> slots;
  // The share of the time that saves may take. Saves to memory that would exceed it are skipped.
  std::optional<double> max_overhead;
  // Starts the agent for a run's canonical path. If unset, slots are the process's own.
  std::function<void(const std::string& run, const std::string& shared_memory)> start_agent;
  Log log;
  // For states that are one model-parallel rank's: the guide that has placed them, which is stored,
  // and where the rank is, for a restore.
  std::string guide;
  std::optional<Coordinates> coordinates;
  bool node_local = false;  // Each machine may see a folder of its own under that path.
  int replicas = 0;         // How many other machines get a copy of each snapshot.
  Fresh fresh;
  std::string mount;  // Where the folder's file system is mounted. The Checkpointer finds that out.
  // As GuideOptions::copies, for a restore under another layout.
  std::vector<std::pair<std::string, int>> copies;
};

// Names a deferrable tensor that the program is known to have written since it described the state.
using Watch = std::function<std::optional<std::string>()>;

struct SaveOptions {
  bool persist = true;
  Replace replace = Replace::kNo;  // Whether a committed step may be saved again.
  bool skip_if_busy = false;       // Only for a save to memory.
  bool stop = false;               // This rank has been asked to stop, so all persist this step.
  native::Metrics metrics;
  // If it is set, deferrable tensors are copied after `save` has returned. It must then keep the
  // state alive. It is called after the copy, and destroyed, on another thread.
  Watch overlap;
};

}  // namespace shardkeep
