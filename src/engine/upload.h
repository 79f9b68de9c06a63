// Reads stored tensors into a device's memory: one pinned buffer is read and verified while the
// other is on its way.
#pragma once

#include <array>

#include "engine/read.h"
#include "engine/transfer.h"

namespace shardkeep {

class Uploader {
 public:
  // Its buffers take half of `io.max_memory`, and no more than `bytes`, the total that will be
  // added. The references must outlive it.
  Uploader(const Sources& sources, Device& device, const IoOptions& io, int64_t bytes);

  // The options for other reads meanwhile, with the other half of the memory.
  const IoOptions& reader() const { return io_; }

  // As plan_copies, for a destination on the device.
  void add(std::string_view name, const Item& item, const Box& box, const Destination& to);
  // Returns when all is on the device. Only what has been verified gets there.
  void finish();

 private:
  struct Buffer {
    explicit Buffer(Device& device) : transfer(&device, Device::Way::kUp) {}
    std::shared_ptr<std::byte> memory;
    Transfer transfer;
  };
  void send();

  const Sources& sources_;
  Device& device_;
  IoOptions io_;
  int64_t capacity_;
  std::array<Buffer, 2> buffers_;
  size_t current_ = 0;
  int64_t used_ = 0;
  std::vector<Copy> copies_;
};

}  // namespace shardkeep
