#include "engine/scan.h"

#include "engine/read.h"
#include "store/memory.h"

namespace shardkeep {
namespace {

// A part of one tensor, and its place in the buffers.
struct BatchPart {
  size_t tensor;
  Region region;
  int64_t offset;
};
using Batch = std::vector<BatchPart>;

// Small tensors share a batch, so that the blocks which they share are read once.
std::vector<Batch> plan_batches(std::span<const Scanned> tensors, int64_t capacity) {
  constexpr int64_t kAlignment = 16;
  std::vector<Batch> batches;
  int64_t used = capacity;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Region& region = tensors[i].region;
    const int64_t item = size_of(tensors[i].dtype);
    for (int64_t at = region.begin; at < region.end;) {
      if (used == capacity) {
        batches.emplace_back();
        used = 0;
      }
      const int64_t count = std::min(region.end - at, (capacity - used) / item);
      batches.back().push_back({i, {region.box, at, at + count}, used});
      used += round_up(count * item, kAlignment);
      at += count;
    }
  }
  return batches;
}

void read_side(std::span<const Scanned> tensors, size_t side, const Batch& batch,
               std::byte* buffer) {
  std::vector<Copy> copies;
  for (const BatchPart& part : batch) {
    const Scanned& tensor = tensors[part.tensor];
    std::byte* to = buffer + part.offset;
    for_each_box(part.region, [&](const Box& box) {
      plan_copies(tensor.name, *tensor.sides[side].item, box,
                  Destination::dense(to, box.shape, tensor.dtype), copies);
      to += box.volume() * size_of(tensor.dtype);
    });
  }
  run_copies(*tensors[0].sides[side].sources, copies, IoOptions::serial());
}

}  // namespace

void scan(std::span<const Scanned> tensors, const IoOptions& io, const RangeVisitor& visit) {
  const auto workers =
      static_cast<int>(std::clamp<int64_t>(io.max_memory / (4 * kMiB), 1, io.threads + 1));
  const int64_t capacity =
      std::clamp(round_down(io.max_memory / 4 / workers, kBlockSize), kBlockSize, 8 * kMiB);
  const std::vector<Batch> batches = plan_batches(tensors, capacity);
  std::vector<Memory> buffers(static_cast<size_t>(workers));
  run_tasks(io, std::ssize(batches), workers, [&](int64_t index, int worker) {
    const size_t sides = tensors[0].sides.size();
    Memory& buffer = buffers[static_cast<size_t>(worker)];
    if (buffer.size() == 0) buffer = Memory::allocate(static_cast<int64_t>(sides) * capacity);
    const auto start = [&](size_t side) {
      return buffer.data() + (static_cast<int64_t>(side) * capacity);
    };
    const Batch& batch = batches[static_cast<size_t>(index)];
    for (size_t side = 0; side < sides; ++side) read_side(tensors, side, batch, start(side));
    std::vector<const std::byte*> data(sides);
    for (const auto& [tensor, region, offset] : batch) {
      for (size_t side = 0; side < sides; ++side) data[side] = start(side) + offset;
      visit(tensor, region, data);
      io.advance(region.size() * size_of(tensors[tensor].sides[0].item->spec->dtype));
    }
  });
}

}  // namespace shardkeep
