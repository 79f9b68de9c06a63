// Reads stored tensors into a device's memory. The reads are those of a load into the host's, but
// they fill pinned buffers, each of which is sent as soon as it is full and verified.
#pragma once

#include "engine/read.h"
#include "tensor/device.h"

namespace shardkeep {

class Uploader {
 public:
  // Its buffers take half of `io.max_memory`. The references must outlive it.
  Uploader(Device& device, const IoOptions& io);

  // As plan_copies, for a destination on the host or on the device.
  void plan(std::string_view name, const Item& item, const Box& box, const Destination& to,
            std::vector<Copy>& copies) const;
  // As run_copies, for what `plan` has given. Only what has been verified gets to the device.
  void run(const Sources& sources, const std::vector<Copy>& copies) const;

 private:
  Device& device_;
  const IoOptions& io_;
  int64_t capacity_;  // Of one buffer.
};

}  // namespace shardkeep
