#include "engine/write.h"

#include "kernels/checksum.h"
#include "store/memory.h"

namespace shardkeep {
namespace {

// A disk reaches its rate only with several large writes in flight. These threads mostly sleep.
constexpr int kWritesInFlight = 4;
constexpr int64_t kChunk = 8 * kMiB;

struct Buffers {
  int count;
  int64_t size;
};

// An object store gets at least one of its parts, whatever the bound.
Buffers buffers_for(const IoOptions& io, WriteFile::Parts parts) {
  // Half of the bound is for these buffers, and half for `fill`, which needs less with few of them.
  const bool few = io.transposes && io.max_memory >= 8 * kChunk;
  const int64_t budget = few ? io.max_memory - (2 * kChunk) : io.max_memory / 2;
  const auto workers = static_cast<int>(
      few ? 2 : std::clamp<int64_t>(budget / kMiB, 1, kWritesInFlight + io.threads - 1));
  const int64_t chunk =
      std::clamp(round_down(budget / workers, kBlockSize), kBlockSize, few ? budget : kChunk);
  if (parts.size == 0) return {workers, chunk};
  const int64_t whole = std::max(parts.size, round_down(chunk, parts.size));
  return {static_cast<int>(std::clamp<int64_t>(budget / whole, 1, parts.in_flight)), whole};
}

}  // namespace

void write_from_memory(WriteFile& file, const std::byte* data, int64_t size, const IoOptions& io) {
  const WriteFile::Parts parts = file.parts();
  const int64_t chunk = parts.size > 0 ? parts.size : (io.pace ? kMiB : kChunk);
  const int workers = parts.size > 0 ? parts.in_flight : kWritesInFlight;
  run_tasks(io, ceil_div(size, chunk), workers, [&](int64_t index, int) {
    const int64_t offset = index * chunk;
    const int64_t count = std::min(chunk, size - offset);
    if (io.pace) io.pace(count);
    file.write(offset, {data + offset, static_cast<size_t>(round_up(count, kIoAlignment))});
    io.advance(count);
  });
}

std::vector<uint64_t> write_from_fill(WriteFile& file, const Fill& fill, int64_t size,
                                      const IoOptions& io) {
  const Buffers shape = buffers_for(io, file.parts());
  const int workers = shape.count;
  const int64_t chunk = shape.size;
  std::vector<Memory> buffers(static_cast<size_t>(workers));
  std::vector<uint64_t> checksums(static_cast<size_t>(ceil_div(size, kBlockSize)));
  run_tasks(io, ceil_div(size, chunk), workers, [&](int64_t index, int worker) {
    Memory& buffer = buffers[static_cast<size_t>(worker)];
    if (buffer.size() == 0)
      buffer = Memory::allocate(std::min(chunk, round_up(size, kIoAlignment)));
    const int64_t offset = index * chunk;
    const int64_t count = std::min(chunk, size - offset);
    fill(offset, buffer.span(0, count));
    for (int64_t at = 0; at < count; at += kBlockSize) {
      checksums[static_cast<size_t>((offset + at) / kBlockSize)] =
          checksum(buffer.span(at, std::min(kBlockSize, count - at)));
    }
    file.write(offset, buffer.span(0, round_up(count, kIoAlignment)));
    io.advance(count);
  });
  return checksums;
}

}  // namespace shardkeep
