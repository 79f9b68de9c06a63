// Fills the image of a file from live memory, be it the host's or a device's.
#pragma once

#include "engine/image.h"
#include "engine/transfer.h"
#include "kernels/strided.h"

namespace shardkeep {

// Live memory that holds a box. `data` is its first element; strides are in bytes.
struct View {
  std::byte* data;
  const Dims* strides;
  bool is_deferrable = false;  // See LiveEntry::is_deferrable.
};

// Thread-safe. The image, the memory and the device must outlive it.
class LiveFill {
 public:
  LiveFill(const Image& image, Device* device, const std::function<View(const ImageBox&)>& locate);

  // The header, or one box.
  struct Segment {
    int64_t begin;  // In the file.
    int64_t end;
    std::byte* data;
    int32_t layout;  // Negative where the memory is dense.
    uint32_t id;     // The id of the box.
    bool is_deferrable;

    bool is_dense() const { return layout < 0; }
  };
  const std::vector<Segment>& segments() const { return segments_; }
  StridedView view_of(const Segment& segment) const;
  int64_t size() const { return segments_.back().end; }
  Device* device() const { return device_; }
  bool uses_device() const { return uses_device_; }

  // From now on `segment` is read from `copy`, which has its bytes on the host. Not thread-safe.
  void redirect(const Segment& segment, const std::byte* copy);

  // Makes this usable as a Fill.
  void operator()(int64_t offset, std::span<std::byte> out) const;

  // These two together copy `size` bytes from `offset` on to `to`. The first adds those that are on
  // a device to `transfer`. Once they have landed, the second copies the rest, past the cache, and
  // stores each block's checksum. There, `offset` starts a block, and `to` is aligned to a page.
  void download(int64_t offset, int64_t size, std::byte* to, Transfer& transfer) const;
  void snapshot(int64_t offset, int64_t size, std::byte* to, uint64_t* checksums) const;

  // Whether the blocks from `offset` on have those checksums. None of them may be on a device.
  bool has_checksums(int64_t offset, int64_t size, const uint64_t* checksums) const;

 private:
  struct Layout {
    StridedView view;
    Walk walk;
  };
  std::vector<Segment>::const_iterator segment_at(int64_t offset) const;
  template <typename Visit>
  void for_each_part(int64_t offset, int64_t size, const Visit& visit) const;
  void copy_from_host(int64_t offset, int64_t size, std::byte* to) const;
  void gather_blocks(int64_t offset, int64_t size, std::byte* to, std::byte* assembly,
                     uint64_t* checksums) const;

  Device* device_;
  bool uses_device_ = false;
  std::vector<Segment> segments_;
  std::vector<Layout> layouts_;
};

}  // namespace shardkeep
