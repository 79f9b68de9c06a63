// A run: restore once, then save at any step without waiting for storage.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/group.h"
#include "shardkeep/state.h"

namespace shardkeep::v1 {

struct CheckpointerOptions {
  Group* group = nullptr;  // Null for one process alone. It must outlive the Checkpointer.
  // Retention keeps the newest `keep` steps and the multiples of `keep_every`; with neither, all.
  std::optional<int64_t> keep = {};
  std::optional<int64_t> keep_every = {};
  // For storage, or the agent, to make any progress.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
  // Where snapshots are kept. If they do not fit there, or the agent cannot be started, there is a
  // warning: saves still work, but a crash loses those that are not yet committed.
  std::string shared_memory = "/dev/shm";
  // The path of the shardkeep program, which is started as the agent that writes the snapshots and
  // outlives this process. If empty, the one that was installed with the library.
  std::string program = {};
  Warn warn = {};
  // A job may not save a top-level key that the run has and that it has not restored. These are
  // the keys that it starts anew on purpose.
  std::vector<std::string> fresh = {};
  // The share of the time that saves may take, such as 0.01. Saves with Persist::kNo that would
  // exceed it are skipped, on all ranks alike. By default none is.
  std::optional<double> max_overhead = {};
};

enum class Persist : uint8_t {
  kNo,   // To memory only, from where a crash or `close` takes the newest step to storage.
  kYes,  // To storage too, in the background.
};

// For one thread at a time, and not for a forked child. One job at a time may have a run. An
// accepted persistent save is committed, or its failure is thrown by the next `save`, `wait` or
// `close`. One that has been moved from can only be assigned to or destroyed.
class SHARDKEEP_EXPORT Checkpointer {
 public:
  // Collective. `folder` is on a file system that all ranks see, and need not exist.
  explicit Checkpointer(const std::string& folder, const CheckpointerOptions& options = {});

  // Not collective. Without `close`, it counts as a crash: it waits until this machine has written
  // the accepted saves, gives any failure as a warning, and leaves the snapshots to the agent.
  ~Checkpointer();
  Checkpointer(Checkpointer&& other) noexcept;
  Checkpointer& operator=(Checkpointer&& other) noexcept;

  // Collective. Fills the state as a strict `load` does, from the newest step that is complete on
  // all ranks, in memory or in storage, and returns that step. A damaged step is quarantined, with
  // a warning, for the one before. On a new run it returns nothing, and changes nothing.
  std::optional<int64_t> restore(const State& state);

  // Collective. Returns once the state has been copied, and may be changed again. A step that is
  // committed cannot be saved again. The result is false if `max_overhead` has skipped the save.
  bool save(int64_t step, const State& state, Persist persist = Persist::kYes);

  // Not collective. Returns once every persistent save so far is committed.
  void wait();

  // Collective. Persists the newest step if it is only in memory, waits, and frees the snapshots.
  // Whether or not it fails, `restore` and `save` fail afterwards, and `close` does nothing.
  void close();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardkeep::v1
