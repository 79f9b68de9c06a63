// How much of a machine's memory snapshots may take, so that training keeps what it needs.
#pragma once

#include <atomic>
#include <string>

#include "store/shared.h"

namespace shardkeep {

// Thread-safe. Sizes are for all ranks of the machine together.
class Room {
 public:
  Room(std::string shared_memory, int ranks)
      : shared_memory_(std::move(shared_memory)), ranks_(ranks) {}

  // Says that a device trains. The host then has no activations that come and go.
  void use_device(int numa_node);

  // What is left within the cgroup's limit, which counts shared memory too.
  int64_t memory() const;
  // What is left of the tmpfs, beyond a share for NCCL and the workers of data loaders.
  int64_t shared_memory() const;

  int numa_node() const { return numa_node_; }
  // Fails, and notes which of the two is short, unless both have `size` bytes left.
  void check_shared(int64_t size) const;
  bool was_short_of_memory() const { return was_short_of_memory_; }
  // Checks again as it allocates, since the other ranks do so at the same time.
  Backing backing() const;

 private:
  std::string shared_memory_;
  int ranks_;
  std::atomic<bool> has_device_ = false;
  std::atomic<int> numa_node_ = -1;
  mutable std::atomic<bool> was_short_of_memory_ = false;
};

}  // namespace shardkeep
