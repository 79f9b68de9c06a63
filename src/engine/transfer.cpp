#include "engine/transfer.h"

#include <cstring>

#include "base/numbers.h"
#include "kernels/strided.h"

namespace shardkeep {
namespace {

// Below this, starting a copy takes longer than the copy.
constexpr int64_t kLeastDirectBytes = kMiB;
// About a millisecond on the bus. Training's own copies may have to queue behind those in flight.
constexpr int64_t kFlightBytes = 64 * kMiB;
constexpr size_t kFlightsInAir = 4;

int64_t left_in_chunk(const std::byte* host) {
  return Device::kPinnedChunk - (reinterpret_cast<intptr_t>(host) % Device::kPinnedChunk);
}

bool is_short_rows(const StridedView& view) {
  return view.item == 1 && view.shape.size() == 2 && view.strides[1] == 1 && view.shape[1] <= 64;
}

DType any_dtype_of_size(int64_t item) {
  switch (item) {
    case 1:
      return DType::kUInt8;
    case 2:
      return DType::kInt16;
    case 4:
      return DType::kInt32;
    case 8:
      return DType::kInt64;
    default:
      return DType::kComplex128;
  }
}

}  // namespace

Transfer::~Transfer() {
  for (const Flight& flight : flights_) {
    try {
      flight.landing();
    } catch (...) {  // NOLINT(bugprone-empty-catch): another failure is on its way out.
    }
  }
}

void Transfer::pack(const StridedView& view, std::byte* host) {
  if (!last_is_open_ || batches_.back().host + batches_.back().bytes != host ||
      batches_.back().bytes + view.bytes() >
          std::min(Device::kStagingBytes, left_in_chunk(batches_.back().host))) {
    batches_.push_back({host});
  }
  batches_.back().bytes += view.bytes();
  batches_.back().views.push_back(view);
  last_is_open_ = true;
}

void Transfer::add(const StridedView& view, std::byte* host) {
  const int64_t bytes = view.bytes();
  // Rows of bytes stay rows, which the framework can join with others of their width.
  if (view.item == 1 && view.shape.size() == 2 && bytes > 0 && bytes < kLeastDirectBytes &&
      bytes <= left_in_chunk(host))
    return pack(view, host);
  const StridedView whole = view.merged();
  const bool is_direct = bytes >= kLeastDirectBytes && whole.is_dense();
  const int64_t most = is_direct ? kFlightBytes : Device::kStagingBytes;
  for (int64_t at = 0, end = 0; at < bytes; at = end) {
    end = at + std::min({most, bytes - at, left_in_chunk(host)});
    whole.cut(at, end, [&](const StridedView& part) {
      if (is_direct) {
        batches_.push_back({host, part.bytes(), {part}});
        last_is_open_ = false;
      } else {
        pack(part.merged(), host);
      }
      host += part.bytes();
    });
  }
}

void Transfer::start() {
  last_is_open_ = false;
  while (flights_.size() < kFlightsInAir && started_ < batches_.size()) {
    const std::span rest = std::span(batches_).subspan(started_);
    size_t count = 1;
    for (int64_t bytes = rest[0].bytes;
         count < rest.size() && bytes + rest[count].bytes <= kFlightBytes; ++count)
      bytes += rest[count].bytes;
    flights_.push_back({device_->start(way_, rest.first(count)), rest[0].host});
    started_ += count;
  }
}

void Transfer::finish(const std::function<void(const std::byte*)>& landed) {
  for (start(); !flights_.empty();) {
    flights_.front().landing();
    flights_.pop_front();
    start();
    if (landed) landed(flights_.empty() ? nullptr : flights_.front().first);
  }
  batches_.clear();
  started_ = 0;
}

std::shared_ptr<std::byte> host_buffer(Device* device, int64_t size) {
  if (device != nullptr) return device->allocate(size);
  const std::shared_ptr<std::byte[]> owner(new std::byte[static_cast<size_t>(size)]);
  return {owner, owner.get()};
}

Gathered::Gathered(Device* device, std::span<const StridedView> views) {
  int64_t size = 0;
  bool needs_device = false;
  for (const StridedView& view : views) {
    size = round_up(size, view.item) + view.bytes();
    needs_device = needs_device || is_on_device(view.data);
  }
  memory_ = host_buffer(needs_device ? device : nullptr, size);
  Transfer transfer(device, Device::Way::kDown);
  parts_.reserve(views.size());
  int64_t at = 0;
  for (const StridedView& view : views) {
    at = round_up(at, view.item);
    std::byte* const to = memory_.get() + at;
    is_on_device(view.data) ? transfer.add(view, to) : copy_densely(view, to);
    parts_.emplace_back(to, static_cast<size_t>(view.bytes()));
    at += view.bytes();
  }
  transfer.finish();
}

void copy_densely(const StridedView& view, std::byte* to) {
  if (is_short_rows(view)) {
    // Each row is a miss of the cache and of the TLB, and those can be served side by side.
    constexpr int64_t kAhead = 16;
    const int64_t rows = view.shape[0];
    for (int64_t row = -kAhead; row < rows; ++row) {
      if (row + kAhead < rows) __builtin_prefetch(view.data + ((row + kAhead) * view.strides[0]));
      if (row < 0) continue;
      std::memcpy(to + (row * view.shape[1]), view.data + (row * view.strides[0]),
                  static_cast<size_t>(view.shape[1]));
    }
    return;
  }
  const DType dtype = any_dtype_of_size(view.item);
  const Walk walk(view.shape, dense_strides(view.shape, view.item), dtype, view.strides, dtype);
  walk.copy(to, view.data, 0, walk.size());
}

}  // namespace shardkeep
