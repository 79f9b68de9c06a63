#include "engine/digest.h"

#include <array>
#include <cstring>

#include "engine/io_options.h"
#include "engine/transfer.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

constexpr int64_t kRow = Device::kDigestRow;
constexpr int64_t kWordsInRow = kRow / int64_t{sizeof(int32_t)};

uint64_t sum_of_row(const std::byte* row) {
  uint64_t sum = 0;
  for (const uint64_t weight : digest_weights()) {
    int32_t word = 0;
    std::memcpy(&word, row, sizeof word);
    sum += static_cast<uint64_t>(int64_t{word}) * weight;
    row += sizeof word;
  }
  return sum;
}

// Rows of one view of the host.
struct Rows {
  const StridedView* view;
  int64_t begin;  // In bytes.
  std::span<uint64_t> sums;
};

void sum_on_host(const Rows& rows) {
  std::vector<std::byte> gathered;
  const std::byte* row = rows.view->data + rows.begin;
  if (!rows.view->is_dense()) {
    gathered.resize(rows.sums.size() * kRow);
    std::byte* to = gathered.data();
    rows.view->cut(rows.begin, rows.begin + std::ssize(gathered), [&](const StridedView& part) {
      copy_densely(part, std::exchange(to, to + part.bytes()));
    });
    row = gathered.data();
  }
  for (uint64_t& sum : rows.sums) sum = sum_of_row(std::exchange(row, row + kRow));
}

// Cuts a device's views into batches, whose sums go to the host one after the other.
class DigestBatches {
 public:
  void add(const StridedView& view, int64_t bytes, const uint64_t* sums) {
    constexpr int64_t kMostDirectBytes = 256 * kMiB;
    const StridedView whole = view.merged();
    const bool is_direct = bytes >= kMiB && whole.is_dense() &&
                           reinterpret_cast<uintptr_t>(whole.data) % sizeof(int32_t) == 0;
    const int64_t most = is_direct ? kMostDirectBytes : Device::kStagingBytes;
    for (int64_t at = 0, end = 0; at < bytes; at = end) {
      auto* const host = reinterpret_cast<std::byte*>(const_cast<uint64_t*>(sums + (at / kRow)));
      if (is_direct || host != open_end_ || batches.back().bytes == most) batches.push_back({host});
      Device::Batch& batch = batches.back();
      end = std::min(at + most - batch.bytes, bytes);
      whole.cut(at, end, [&](const StridedView& part) { batch.views.push_back(part.merged()); });
      batch.bytes += end - at;
      open_end_ = is_direct ? nullptr : host + ((end - at) / kRow * int64_t{sizeof(uint64_t)});
    }
  }

  std::vector<Device::Batch> batches;

 private:
  const std::byte* open_end_ = nullptr;  // Of the sums of the last batch, if it is being packed.
};

}  // namespace

std::span<const uint64_t> digest_weights() {
  static constexpr auto kWeights = [] {
    std::array<uint64_t, kWordsInRow> weights{};
    for (size_t i = 0; i < weights.size(); ++i) weights.at(i) = mix(0, i) | 1U;
    return weights;
  }();
  return kWeights;
}

std::vector<uint64_t> digests_of(Device* device, std::span<const StridedView> views, int threads) {
  constexpr size_t kRowsInTask = 256;
  size_t count = 0;
  bool needs_device = false;
  for (const StridedView& view : views) {
    count += static_cast<size_t>(view.bytes() / kRow);
    needs_device = needs_device || (is_on_device(view.data) && view.bytes() >= kRow);
  }
  const auto memory =
      host_buffer(needs_device ? device : nullptr, static_cast<int64_t>(count * sizeof(uint64_t)));
  std::span rest(reinterpret_cast<uint64_t*>(memory.get()), count);

  DigestBatches on_device;
  std::vector<Rows> on_host;
  std::vector<StridedView> tails;
  std::vector<std::pair<std::span<uint64_t>, size_t>>
      parts;  // Each view's sums, and its tails' end.
  for (const StridedView& view : views) {
    const int64_t bytes = round_down(view.bytes(), kRow);
    const std::span sums = rest.first(static_cast<size_t>(bytes / kRow));
    rest = rest.subspan(sums.size());
    if (is_on_device(view.data)) on_device.add(view, bytes, sums.data());
    for (size_t at = 0; !is_on_device(view.data) && at < sums.size(); at += kRowsInTask) {
      on_host.push_back({&view, static_cast<int64_t>(at) * kRow,
                         sums.subspan(at, std::min(kRowsInTask, sums.size() - at))});
    }
    if (bytes < view.bytes())
      view.cut(bytes, view.bytes(), [&](const StridedView& tail) { tails.push_back(tail); });
    parts.emplace_back(sums, tails.size());
  }
  if (needs_device) device->start(Device::Way::kDigest, on_device.batches)();
  run_tasks({}, std::ssize(on_host), threads,
            [&](int64_t index, int) { sum_on_host(on_host[static_cast<size_t>(index)]); });

  const Gathered gathered(device, tails);
  std::vector<uint64_t> digests;
  size_t first = 0;
  for (const auto& [sums, end] : parts) {
    std::span<const std::byte> tail;
    if (first < end) tail = {gathered[first].data(), std::to_address(gathered[end - 1].end())};
    digests.push_back(mix(checksum(std::as_bytes(sums)), checksum(tail)));
    first = end;
  }
  return digests;
}

}  // namespace shardkeep
