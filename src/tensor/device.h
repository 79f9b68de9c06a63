// The interface to memory that only its framework can reach, such as a GPU's.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "tensor/box.h"

namespace shardkeep {

// Tensors on a device get made-up addresses from this one on, where no process has memory. Ties,
// guides and plans can then treat all tensors alike, and code that forgets the difference crashes
// instead of reading wrong data.
constexpr uintptr_t kDeviceAddresses = uintptr_t{1} << 62U;

inline bool is_on_device(const std::byte* data) {
  return reinterpret_cast<uintptr_t>(data) >> 60U == kDeviceAddresses >> 60U;
}

// Elements in the memory of the host or a device. Strides are in bytes.
struct StridedView {
  std::byte* data = nullptr;
  Dims shape;
  Dims strides;
  int64_t item = 1;

  static StridedView of_bytes(std::byte* data, int64_t size) { return {data, {size}, {1}, 1}; }
  int64_t bytes() const { return volume(shape) * item; }
  bool is_dense() const;
  // The same elements in the same order, with the fewest dimensions; as bytes if it is dense.
  StridedView merged() const;

  // Calls `visit` with views that, laid end to end, are its bytes from `begin` to `end`. Both are
  // multiples of `item`.
  template <typename Visit>
  void cut(int64_t begin, int64_t end, const Visit& visit) const {
    const Box whole = Box::whole(shape);
    for_each_box({whole, begin / item, end / item}, [&](const Box& box) {
      visit(StridedView{data + offset_of(box.offset, whole.offset, strides), box.shape, strides,
                        item});
    });
  }
};

// A framework's access to the devices of one state. Thread-safe. Its copies run after all the work
// that had been queued when the state was described.
class Device {
 public:
  enum class Way : uint8_t {
    kDown,
    kUp,
    kDigest,  // The host gets only a 64-bit sum for each row. See engine/digest.h.
  };
  static constexpr int64_t kDigestRow = int64_t{16} << 10U;

  // One copy between host and device. The views lie end to end at `host`, each aligned. Unless it
  // is a single view of bytes, it has at most kStagingBytes, and is packed on the device.
  struct Batch {
    std::byte* host = nullptr;
    int64_t bytes = 0;
    std::vector<StridedView> views;
  };
  // The size of the one buffer for packing that is allocated on each device.
  static constexpr int64_t kStagingBytes = int64_t{16} << 20U;
  // No batch crosses a multiple of this in the host's addresses. So a slot can be pinned a chunk at
  // a time, and the driver serves training in between.
  static constexpr int64_t kPinnedChunk = int64_t{64} << 20U;

  // Waits until the copies are done.
  using Landing = std::function<void()>;

  virtual ~Device() = default;
  // Queues the copies. If it fails, none of them is still under way.
  virtual Landing start(Way way, std::span<const Batch> batches) = 0;
  // Allocates pinned memory on the host.
  virtual std::shared_ptr<std::byte> allocate(int64_t size) = 0;
  // Memory stays pinned for as long as this lives. Calling it waits until it is pinned.
  using Pinning = std::function<void()>;
  // Begins to pin `memory`, which `owner` keeps mapped. Until it is pinned, copies are slower.
  using Pinner = std::function<Pinning(std::span<std::byte> memory, std::shared_ptr<void> owner)>;
  // The result keeps no tensor alive.
  virtual Pinner pinner() = 0;
  // The NUMA node that is nearest, or -1.
  virtual int numa_node() { return -1; }
  // Whether copies to the device have turned out wrong since the last call. It has then changed its
  // way of copying, and they must all be made again.
  virtual bool must_repeat_uploads() { return false; }
};

}  // namespace shardkeep
