#include "node/room.h"

#include "base/numbers.h"
#include "base/text.h"
#include "store/machine.h"

namespace shardkeep {

void Room::use_device(int numa_node) {
  has_device_ = true;
  numa_node_ = numa_node;
}

int64_t Room::memory() const {
  const Space space = memory_space();
  const int64_t margin =
      std::clamp(space.total / 16, std::min((32 + (16 * ranks_)) * kMiB, kGiB), 8 * kGiB);
  const int64_t training = has_device_ ? 0 : memory_given_back() * ranks_;
  return std::max<int64_t>(space.free - margin - training, 0);
}

int64_t Room::shared_memory() const {
  const Space space = space_of(shared_memory_);
  const int64_t for_others = std::min(space.total / 4, 2 * kGiB * ranks_);
  return std::max(space.free - for_others, space.free / 16);
}

void Room::check_shared(int64_t size) const {
  was_short_of_memory_ = false;
  if (shared_memory() < size) {
    fail(Fault::kIo, "{} has {} free, some of which is left to NCCL and data loaders",
         quote(shared_memory_), format_bytes(space_of(shared_memory_).free));
  }
  if (const int64_t left = memory(); left < size) {
    was_short_of_memory_ = true;
    fail(Fault::kIo, "the job's {} of memory have only {} to spare",
         format_bytes(memory_space().total), format_bytes(left));
  }
}

Backing Room::backing() const {
  return {numa_node_, [this](int64_t left) { check_shared(left); }};
}

}  // namespace shardkeep
