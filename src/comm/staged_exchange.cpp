#include "comm/staged_exchange.h"

#include "base/numbers.h"
#include "engine/transfer.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

constexpr size_t kBatchBytes = 32 * kMiB;

// Cuts the buffers into batches by their sizes alone, so that both sides cut alike.
std::vector<std::vector<PeerBuffer>> batches_of(std::span<const PeerBuffer> peer_buffers) {
  std::vector<std::vector<PeerBuffer>> batches;
  size_t room = 0;
  for (auto [peer, bytes] : peer_buffers) {
    while (!bytes.empty()) {
      if (room == 0) {
        batches.emplace_back();
        room = kBatchBytes;
      }
      const size_t size = std::min(room, bytes.size());
      batches.back().push_back({peer, bytes.first(size)});
      bytes = bytes.subspan(size);
      room -= size;
    }
  }
  return batches;
}

// The buffers of one batch, with a buffer on the host for those that are on a device.
class BounceBuffer {
 public:
  BounceBuffer(Device* device, Device::Way way, std::vector<PeerBuffer> batch)
      : peer_buffers_(std::move(batch)), transfer_(device, way) {
    int64_t size = 0;
    for (const PeerBuffer& peer_buffer : peer_buffers_)
      size += is_on_device(peer_buffer.bytes.data()) ? std::ssize(peer_buffer.bytes) : 0;
    if (size == 0) return;
    buffer_ = device->allocate(size);
    std::byte* host = buffer_.get();
    for (auto& [peer, bytes] : peer_buffers_) {
      if (!is_on_device(bytes.data())) continue;
      transfer_.add(StridedView::of_bytes(bytes.data(), std::ssize(bytes)), host);
      bytes = {std::exchange(host, host + bytes.size()), bytes.size()};
    }
  }

  const std::vector<PeerBuffer>& peer_buffers() const { return peer_buffers_; }
  void move() { transfer_.finish(); }

 private:
  std::vector<PeerBuffer> peer_buffers_;
  std::shared_ptr<std::byte> buffer_;
  Transfer transfer_;
};

}  // namespace

void exchange_anywhere(Group& group, Device* device, std::span<const PeerBuffer> sent,
                       std::span<const PeerBuffer> received, const Phase& phase) {
  auto outward = batches_of(sent);
  auto inward = batches_of(received);
  outward.resize(std::max(outward.size(), inward.size()));
  inward.resize(outward.size());
  for (size_t batch = 0; batch < outward.size(); ++batch) {
    BounceBuffer out(device, Device::Way::kDown, std::move(outward[batch]));
    BounceBuffer in(device, Device::Way::kUp, std::move(inward[batch]));
    out.move();
    group.exchange(out.peer_buffers(), in.peer_buffers(), phase.text);
    in.move();
  }
}

uint64_t digest_anywhere(Device* device, std::span<const PeerBuffer> peer_buffers) {
  uint64_t digest = 0;
  for (std::vector<PeerBuffer>& batch : batches_of(peer_buffers)) {
    BounceBuffer bounce(device, Device::Way::kDown, std::move(batch));
    bounce.move();
    for (const PeerBuffer& peer_buffer : bounce.peer_buffers())
      digest = mix(digest, checksum(peer_buffer.bytes));
  }
  return digest;
}

}  // namespace shardkeep
