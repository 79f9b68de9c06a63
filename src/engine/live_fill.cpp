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
  strands_.reserve(image.boxes.size() + 1);
  auto* const text = reinterpret_cast<std::byte*>(const_cast<char*>(image.header.data()));
  strands_.push_back({0, header, text, -1, 0, false});
  for (const ImageBox& box : image.boxes) {
    const View view = locate(box);
    const int64_t item = size_of(box.dtype);
    StridedView strip{view.data, box.box.shape, *view.strides, item};
    const bool dense = strip.is_dense();
    strands_.push_back({header + box.offset, header + box.offset + strip.bytes(), view.data,
                        dense ? -1 : static_cast<int32_t>(layouts_.size()), box.id,
                        view.is_deferrable});
    uses_device_ = uses_device_ || is_on_device(view.data);
    if (dense) continue;
    Walk walk(strip.shape, dense_strides(strip.shape, item), box.dtype, strip.strides, box.dtype);
    layouts_.push_back({std::move(strip), std::move(walk)});
  }
}

StridedView LiveFill::strip_of(const Strand& strand) const {
  return strand.is_dense() ? StridedView::of_bytes(strand.data, strand.end - strand.begin)
                           : layouts_[static_cast<size_t>(strand.layout)].strip;
}

std::vector<LiveFill::Strand>::const_iterator LiveFill::strand_at(int64_t offset) const {
  return std::ranges::upper_bound(strands_, offset, {}, &Strand::end);
}

// Calls `visit(strand, first, last, at)`: its bytes from `first` to `last` lie `at` after `offset`.
template <typename Visit>
void LiveFill::for_each_part(int64_t offset, int64_t size, const Visit& visit) const {
  const int64_t end = offset + size;
  for (auto strand = strand_at(offset); strand != strands_.end() && strand->begin < end; ++strand) {
    const int64_t from = std::max(offset, strand->begin);
    visit(*strand, from - strand->begin, std::min(end, strand->end) - strand->begin, from - offset);
  }
}

void LiveFill::copy_from_host(int64_t offset, int64_t size, std::byte* to) const {
  for_each_part(offset, size, [&](const Strand& strand, int64_t first, int64_t last, int64_t at) {
    if (is_on_device(strand.data)) return;
    if (strand.is_dense()) {
      std::memcpy(to + at, strand.data + first, static_cast<size_t>(last - first));
    } else {
      const Walk& walk = layouts_[static_cast<size_t>(strand.layout)].walk;
      const int64_t item = walk.from_item();
      walk.copy(to + at, strand.data + walk.from_offset(first / item), first / item, last / item);
    }
  });
}

void LiveFill::download(int64_t offset, int64_t size, std::byte* to, Transfer& transfer) const {
  if (!uses_device_) return;
  for_each_part(offset, size, [&](const Strand& strand, int64_t first, int64_t last, int64_t at) {
    if (!is_on_device(strand.data)) return;
    strip_of(strand).cut(first, last, [&](const StridedView& part) {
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

// Whole blocks of several strands. Only where they meet or are strided is it put together first.
void LiveFill::gather_blocks(int64_t offset, int64_t size, std::byte* to, std::byte* assembly,
                             uint64_t* checksums) const {
  std::array<const std::byte*, kBatch / kStretchBytes> stretches{};
  auto strand = strand_at(offset);
  int64_t done = 0;  // From here up to `at`, the bytes are yet to be put together.
  for (int64_t at = 0; at < size; at += kStretchBytes) {
    while (strand->end <= offset + at) ++strand;
    const bool is_direct = strand->is_dense() && offset + at + kStretchBytes <= strand->end;
    stretches[static_cast<size_t>(at / kStretchBytes)] =
        is_direct ? strand->data + (offset + at - strand->begin) : assembly + at;
    if (!is_direct) continue;
    if (done < at) copy_from_host(offset + done, at - done, assembly + done);
    done = at + kStretchBytes;
  }
  if (done < size) copy_from_host(offset + done, size - done, assembly + done);
  kernels().gather_and_checksum(to, stretches.data(), kBlockSize, size / kBlockSize, checksums);
}

void LiveFill::snapshot(int64_t offset, int64_t size, std::byte* to, uint64_t* checksums) const {
  std::unique_ptr<std::byte[]> assembly;
  const Kernels& kernel = kernels();
  for (const int64_t end = offset + size; offset < end;) {
    // Whole blocks, or the short one at the end.
    const int64_t block = std::min(kBlockSize, end - offset);
    const int64_t blocks = std::min(kBatch, end - offset) / block;
    const int64_t count = blocks * block;
    const Strand& strand = *strand_at(offset);
    if (strand.is_dense() && offset + count <= strand.end && !is_on_device(strand.data)) {
      const std::byte* from = strand.data + (offset - strand.begin);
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

}  // namespace shardkeep
