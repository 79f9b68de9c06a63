#include "engine/live_fill.h"

#include <array>
#include <cstring>

#include "kernels/checksum.h"

namespace shardkeep {
namespace {

// What the kernels take at once. It also gives a transposed tensor, which is put together in the
// cache first, rows enough to use whole cache lines.
constexpr int64_t kBatch = kBlocksAtOnce * kBlockSize;

}  // namespace

LiveFill::LiveFill(const Image& image, Device* device,
                   const std::function<View(const ImageBox&)>& locate)
    : device_(device) {
  const int64_t header = std::ssize(image.header);
  segments_.reserve(image.boxes.size() + 1);
  auto* const text = reinterpret_cast<std::byte*>(const_cast<char*>(image.header.data()));
  segments_.push_back({0, header, text, -1, 0, false});
  for (const ImageBox& box : image.boxes) {
    const View live = locate(box);
    const int64_t item = size_of(box.dtype);
    StridedView view{live.data, box.box.shape, *live.strides, item};
    const bool dense = view.is_dense();
    segments_.push_back({header + box.offset, header + box.offset + view.bytes(), live.data,
                         dense ? -1 : static_cast<int32_t>(layouts_.size()), box.id,
                         live.is_deferrable});
    uses_device_ = uses_device_ || is_on_device(live.data);
    if (dense) continue;
    Walk walk(view.shape, dense_strides(view.shape, item), box.dtype, view.strides, box.dtype);
    layouts_.push_back({std::move(view), std::move(walk)});
  }
}

StridedView LiveFill::view_of(const Segment& segment) const {
  return segment.is_dense() ? StridedView::of_bytes(segment.data, segment.end - segment.begin)
                            : layouts_[static_cast<size_t>(segment.layout)].view;
}

void LiveFill::redirect(const Segment& segment, const std::byte* copy) {
  Segment& own = segments_[static_cast<size_t>(&segment - segments_.data())];
  own.data = const_cast<std::byte*>(copy);
  own.layout = -1;
}

std::vector<LiveFill::Segment>::const_iterator LiveFill::segment_at(int64_t offset) const {
  return std::ranges::upper_bound(segments_, offset, {}, &Segment::end);
}

// Calls `visit(segment, first, last, at)`: those bytes of the segment lie `at` after `offset`.
template <typename Visit>
void LiveFill::for_each_part(int64_t offset, int64_t size, const Visit& visit) const {
  const int64_t end = offset + size;
  for (auto segment = segment_at(offset); segment != segments_.end() && segment->begin < end;
       ++segment) {
    const int64_t from = std::max(offset, segment->begin);
    visit(*segment, from - segment->begin, std::min(end, segment->end) - segment->begin,
          from - offset);
  }
}

void LiveFill::copy_from_host(int64_t offset, int64_t size, std::byte* to) const {
  for_each_part(offset, size, [&](const Segment& segment, int64_t first, int64_t last, int64_t at) {
    if (is_on_device(segment.data)) return;
    if (segment.is_dense()) {
      std::memcpy(to + at, segment.data + first, static_cast<size_t>(last - first));
    } else {
      const Walk& walk = layouts_[static_cast<size_t>(segment.layout)].walk;
      const int64_t item = walk.from_item();
      walk.copy(to + at, segment.data + walk.from_offset(first / item), first / item, last / item);
    }
  });
}

void LiveFill::download(int64_t offset, int64_t size, std::byte* to, Transfer& transfer) const {
  if (!uses_device_) return;
  for_each_part(offset, size, [&](const Segment& segment, int64_t first, int64_t last, int64_t at) {
    if (!is_on_device(segment.data)) return;
    view_of(segment).cut(first, last, [&](const StridedView& part) {
      transfer.add(part, to + at);
      at += part.bytes();
    });
  });
}

void LiveFill::operator()(int64_t offset, std::span<std::byte> out) const {
  Transfer transfer(device_, Device::Way::kDown);
  download(offset, std::ssize(out), out.data(), transfer);
  transfer.start();
  copy_from_host(offset, std::ssize(out), out.data());
  transfer.finish();
}

// Copies whole blocks that span several segments. Bytes go through `assembly` only where segments
// meet or are strided.
void LiveFill::gather_blocks(int64_t offset, int64_t size, std::byte* to, std::byte* assembly,
                             uint64_t* checksums) const {
  std::array<const std::byte*, kBatch / kRoundBytes> rounds{};
  auto segment = segment_at(offset);
  int64_t done = 0;  // From here up to `at`, the bytes are yet to be put together.
  for (int64_t at = 0; at < size; at += kRoundBytes) {
    while (segment->end <= offset + at) ++segment;
    const bool is_direct = segment->is_dense() && offset + at + kRoundBytes <= segment->end;
    rounds[static_cast<size_t>(at / kRoundBytes)] =
        is_direct ? segment->data + (offset + at - segment->begin) : assembly + at;
    if (!is_direct) continue;
    if (done < at) copy_from_host(offset + done, at - done, assembly + done);
    done = at + kRoundBytes;
  }
  if (done < size) copy_from_host(offset + done, size - done, assembly + done);
  kernels().gather_and_checksum(to, rounds.data(), kBlockSize, size / kBlockSize, checksums);
}

void LiveFill::snapshot(int64_t offset, int64_t size, std::byte* to, uint64_t* checksums) const {
  std::unique_ptr<std::byte[]> assembly;
  const Kernels& kernel = kernels();
  for (const int64_t end = offset + size; offset < end;) {
    // Whole blocks, or the short one at the end.
    const int64_t block = std::min(kBlockSize, end - offset);
    const int64_t blocks = std::min(kBatch, end - offset) / block;
    const int64_t count = blocks * block;
    const Segment& segment = *segment_at(offset);
    if (segment.is_dense() && offset + count <= segment.end && !is_on_device(segment.data)) {
      const std::byte* from = segment.data + (offset - segment.begin);
      kernel.copy_and_checksum(to, from, block, blocks, checksums);
    } else if (uses_device_) {
      copy_from_host(offset, count, to);  // Around what has landed there.
      for (int64_t i = 0; i < blocks; ++i) checksums[i] = kernel.checksum(to + (i * block), block);
    } else {
      if (!assembly) assembly.reset(new std::byte[kBatch]);
      if (block == kBlockSize) {
        gather_blocks(offset, count, to, assembly.get(), checksums);
      } else {
        copy_from_host(offset, count, assembly.get());
        kernel.copy_and_checksum(to, assembly.get(), block, blocks, checksums);
      }
    }
    to += count;
    offset += count;
    checksums += blocks;
  }
}

bool LiveFill::has_checksums(int64_t offset, int64_t size, const uint64_t* checksums) const {
  std::unique_ptr<std::byte[]> assembly;
  for (const int64_t end = offset + size; offset < end; offset += kBlockSize, ++checksums) {
    const int64_t block = std::min(kBlockSize, end - offset);
    const Segment& segment = *segment_at(offset);
    const std::byte* bytes = segment.data + (offset - segment.begin);
    auto* checksum = kernels().checksum_in_sequence;
    if (!segment.is_dense() || offset + block > segment.end) {
      checksum = kernels().checksum;
      if (!assembly) assembly.reset(new std::byte[kBlockSize]);
      copy_from_host(offset, block, assembly.get());
      bytes = assembly.get();
    }
    if (checksum(bytes, block) != *checksums) return false;
  }
  return true;
}

}  // namespace shardkeep
