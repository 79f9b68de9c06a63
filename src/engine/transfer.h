// Moves bytes between devices and the host: in batches, and with several copies under way.
#pragma once

#include <deque>

#include "tensor/device.h"

namespace shardkeep {

class Transfer {
 public:
  // `device` may be null if nothing is added.
  Transfer(Device* device, Device::Way way) : device_(device), way_(way) {}
  // Waits for what is under way, so that its memory may be freed afterwards.
  ~Transfer();
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  // Adds a copy between `view`, on a device, and dense, aligned bytes at `host`. Nothing moves yet.
  // Small views that follow each other on the host travel together.
  void add(const StridedView& view, std::byte* host);

  // Starts the first copies, and returns.
  void start();
  // Makes all copies. Each time that some have landed, `landed` gets the host's address of the
  // first byte, in the order of `add`, that has not; null at the end.
  void finish(const std::function<void(const std::byte* pending)>& landed = {});

 private:
  struct Flight {
    Device::Landing landing;
    const std::byte* first;
  };
  void pack(const StridedView& view, std::byte* host);

  Device* device_;
  Device::Way way_;
  std::vector<Device::Batch> batches_;
  bool last_is_open_ = false;
  size_t started_ = 0;
  std::deque<Flight> flights_;
};

// Memory on the host, which is pinned unless `device` is null.
std::shared_ptr<std::byte> host_buffer(Device* device, int64_t size);

// Views of the host or of a device, copied end to end into the host's memory.
class Gathered {
 public:
  Gathered(Device* device, std::span<const StridedView> views);
  std::span<const std::byte> operator[](size_t view) const { return parts_[view]; }

 private:
  std::shared_ptr<std::byte> memory_;
  std::vector<std::span<std::byte>> parts_;
};

// Copies a view of the host's memory to `to`, densely.
void copy_densely(const StridedView& view, std::byte* to);

}  // namespace shardkeep
