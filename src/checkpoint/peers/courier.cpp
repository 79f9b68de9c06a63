#include "checkpoint/peers/courier.h"

#include "base/numbers.h"
#include "engine/transfer.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

constexpr size_t kTripBytes = 32 * kMiB;

// Cut by their sizes alone, and so alike on both sides.
std::vector<std::vector<Parcel>> trips_of(std::span<const Parcel> parcels) {
  std::vector<std::vector<Parcel>> trips;
  size_t room = 0;
  for (auto [peer, bytes] : parcels) {
    while (!bytes.empty()) {
      if (room == 0) {
        trips.emplace_back();
        room = kTripBytes;
      }
      const size_t size = std::min(room, bytes.size());
      trips.back().push_back({peer, bytes.first(size)});
      bytes = bytes.subspan(size);
      room -= size;
    }
  }
  return trips;
}

// The parcels of one trip, with a buffer on the host for those that are on a device.
class Depot {
 public:
  Depot(Device* device, Device::Way way, std::vector<Parcel> trip)
      : parcels_(std::move(trip)), transfer_(device, way) {
    int64_t size = 0;
    for (const Parcel& parcel : parcels_)
      size += is_on_device(parcel.bytes.data()) ? std::ssize(parcel.bytes) : 0;
    if (size == 0) return;
    buffer_ = device->allocate(size);
    std::byte* host = buffer_.get();
    for (auto& [peer, bytes] : parcels_) {
      if (!is_on_device(bytes.data())) continue;
      transfer_.add(Strip::of_bytes(bytes.data(), std::ssize(bytes)), host);
      bytes = {std::exchange(host, host + bytes.size()), bytes.size()};
    }
  }

  const std::vector<Parcel>& parcels() const { return parcels_; }
  void move() { transfer_.finish(); }

 private:
  std::vector<Parcel> parcels_;
  std::shared_ptr<std::byte> buffer_;
  Transfer transfer_;
};

}  // namespace

void exchange_anywhere(Group& group, Device* device, std::span<const Parcel> sent,
                       std::span<const Parcel> received, const std::string& phase) {
  auto outward = trips_of(sent);
  auto inward = trips_of(received);
  outward.resize(std::max(outward.size(), inward.size()));
  inward.resize(outward.size());
  for (size_t trip = 0; trip < outward.size(); ++trip) {
    Depot out(device, Device::Way::kDown, std::move(outward[trip]));
    Depot in(device, Device::Way::kUp, std::move(inward[trip]));
    out.move();
    group.exchange(out.parcels(), in.parcels(), phase);
    in.move();
  }
}

uint64_t digest_anywhere(Device* device, std::span<const Parcel> parcels) {
  uint64_t digest = 0;
  for (std::vector<Parcel>& trip : trips_of(parcels)) {
    Depot depot(device, Device::Way::kDown, std::move(trip));
    depot.move();
    for (const Parcel& parcel : depot.parcels()) digest = mix(digest, checksum(parcel.bytes));
  }
  return digest;
}

}  // namespace shardkeep
