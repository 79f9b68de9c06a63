#include "engine/output.h"

#include <condition_variable>
#include <cstring>
#include <set>

#include "base/mutex.h"
#include "engine/write.h"
#include "kernels/checksum.h"
#include "kernels/crc32.h"
#include "store/memory.h"

namespace shardkeep {
namespace {

constexpr int64_t kCrcSize = 4;

// The first range that ends after `offset`.
size_t range_at(const CrcFields& crcs, int64_t offset) {
  return static_cast<size_t>(
      std::ranges::upper_bound(crcs.ranges, offset, {}, &CrcFields::Range::end) -
      crcs.ranges.begin());
}

std::span<const CrcFields::Field> fields_in(const CrcFields& crcs, int64_t begin, int64_t end) {
  constexpr auto kOffset = &CrcFields::Field::offset;
  return {std::ranges::upper_bound(crcs.fields, begin - kCrcSize, {}, kOffset),
          std::ranges::lower_bound(crcs.fields, end, {}, kOffset)};
}

// Whether the chunk has all of the field and of its range.
bool is_within(const CrcFields& crcs, const CrcFields::Field& field, const Chunk& chunk) {
  const CrcFields::Range& range = crcs.ranges[field.range];
  return range.begin >= chunk.begin && range.end > chunk.begin &&
         field.offset + kCrcSize <= chunk.end;
}

void paint_crc(std::span<std::byte> out, int64_t offset, const CrcFields::Field& field,
               uint32_t crc) {
  paint(out, offset, field.offset, {reinterpret_cast<const char*>(&crc), sizeof crc});
}

// Fills a chunk and its CRC fields. Its parts are filled side by side, starting in rising order.
// Each then waits for those before it, because it may hold the CRC of a range that began there.
class CrcFiller {
 public:
  CrcFiller(const Output& output, Chunk& chunk)
      : output_(output),
        chunk_(chunk),
        first_(range_at(output.crcs, chunk.begin)),
        filled_up_to_(chunk.begin) {
    chunk.shares.clear();
  }

  void fill(int64_t offset, std::span<std::byte> out) {
    try {
      output_.fill(offset, out);
      if (!output_.crcs.fields.empty()) add_crcs(offset, out);
    } catch (...) {
      const MutexLock lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
      turn_.notify_all();
      throw;
    }
  }

 private:
  void add_crcs(int64_t offset, std::span<std::byte> out) {
    const CrcFields& crcs = output_.crcs;
    const int64_t end = offset + std::ssize(out);
    const size_t first = range_at(crcs, offset);
    std::vector<uint32_t> shares;
    for (size_t i = first; i < crcs.ranges.size() && crcs.ranges[i].begin < end; ++i) {
      const int64_t from = std::max(offset, crcs.ranges[i].begin);
      const int64_t to = std::min(end, crcs.ranges[i].end);
      const auto part =
          out.subspan(static_cast<size_t>(from - offset), static_cast<size_t>(to - from));
      shares.push_back(crc32_share(crc32_of(part), crcs.ranges[i].end - to));
    }
    MutexLock lock(mutex_);
    while (filled_up_to_ != offset && !failure_) turn_.wait(lock);
    if (failure_) std::rethrow_exception(failure_);
    chunk_.shares.resize(first - first_ + shares.size());
    for (size_t i = 0; i < shares.size(); ++i) chunk_.shares[first - first_ + i] ^= shares[i];
    for (const CrcFields::Field& field : fields_in(crcs, offset, end)) {
      if (is_within(crcs, field, chunk_))
        paint_crc(out, offset, field, chunk_.shares.at(field.range - first_));
    }
    filled_up_to_ = end;
    turn_.notify_all();
  }

  const Output& output_;
  Chunk& chunk_;
  size_t first_;
  Mutex mutex_;
  std::condition_variable turn_;
  int64_t filled_up_to_ SK_GUARDED_BY(mutex_);
  std::exception_ptr failure_ SK_GUARDED_BY(mutex_);
};

class ShiftedFile : public WriteFile {
 public:
  ShiftedFile(WriteFile& file, int64_t start) : file_(file), start_(start) {}
  void write(int64_t offset, std::span<const std::byte> bytes) override {
    file_.write(start_ + offset, bytes);
  }
  void finish() override { file_.finish(); }

 private:
  WriteFile& file_;
  int64_t start_;
};

uint64_t digest_of(const std::vector<uint64_t>& checksums) {
  return checksum(std::as_bytes(std::span(checksums)));
}

}  // namespace

Output text_file(std::string name, std::string text) {
  Output output{std::move(name), std::ssize(text), {}, checksum(text)};
  output.fill = [held = std::make_shared<std::string>(std::move(text))](
                    int64_t offset, std::span<std::byte> out) { paint(out, offset, 0, *held); };
  return output;
}

Output stored_file(std::string name, Image image, std::shared_ptr<const Sources> sources,
                   std::vector<Listed> items) {
  Output output{std::move(name), image.size(), {}, digest_of(image, items)};
  const auto held =
      std::make_shared<std::pair<Image, std::vector<Listed>>>(std::move(image), std::move(items));
  output.fill = [held, sources = std::move(sources)](int64_t offset, std::span<std::byte> out) {
    stored_fill(held->first, *sources, held->second)(offset, out);
  };
  return output;
}

void paint(std::span<std::byte> out, int64_t offset, int64_t at, std::string_view bytes) {
  const int64_t first = std::max(offset, at);
  const int64_t last = std::min(offset + std::ssize(out), at + std::ssize(bytes));
  if (first >= last) return;
  std::memcpy(out.data() + (first - offset), bytes.data() + (first - at),
              static_cast<size_t>(last - first));
}

void write_chunk(WriteFile& file, const Output& output, Chunk& chunk, const IoOptions& io) {
  CrcFiller filler(output, chunk);
  ShiftedFile shifted(file, chunk.begin);
  chunk.checksums = write_from_fill(
      chunk.begin == 0 ? file : shifted,
      [&](int64_t offset, std::span<std::byte> out) { filler.fill(chunk.begin + offset, out); },
      chunk.size(), io);
  chunk.digest = digest_of(chunk.checksums);
  file.finish();
}

bool is_intact(const ReadFile& file, const Output& output, Chunk& chunk, const IoOptions& io) {
  constexpr int64_t kPiece = 4 * kBlockSize;
  const auto workers =
      static_cast<int>(std::clamp<int64_t>(io.max_memory / kPiece, 1, std::max(4, io.threads)));
  std::vector<Memory> buffers(static_cast<size_t>(workers));
  chunk.checksums.resize(static_cast<size_t>(ceil_div(chunk.size(), kBlockSize)));
  run_tasks(io, ceil_div(chunk.size(), kPiece), workers, [&](int64_t index, int worker) {
    Memory& buffer = buffers[static_cast<size_t>(worker)];
    if (buffer.size() == 0) buffer = Memory::allocate(kPiece);
    const int64_t offset = chunk.begin + (index * kPiece);
    const int64_t count = std::min(kPiece, chunk.end - offset);
    file.read(offset, buffer.span(0, count));
    // `finish_crcs` may have filled in these fields since.
    for (const CrcFields::Field& field : fields_in(output.crcs, offset, offset + count)) {
      if (!is_within(output.crcs, field, chunk)) paint_crc(buffer.span(0, count), offset, field, 0);
    }
    for (int64_t at = 0; at < count; at += kBlockSize) {
      chunk.checksums[static_cast<size_t>(((index * kPiece) + at) / kBlockSize)] =
          checksum(buffer.span(at, std::min(kBlockSize, count - at)));
    }
    io.advance(count);
  });
  return digest_of(chunk.checksums) == chunk.digest;
}

void finish_crcs(WriteFile& file, const Output& output, std::span<const Chunk> chunks,
                 const IoOptions& io) {
  std::vector<uint32_t> crcs(output.crcs.ranges.size());
  std::set<int64_t> blocks;
  for (const Chunk& chunk : chunks) {
    size_t range = range_at(output.crcs, chunk.begin);
    for (const uint32_t share : chunk.shares) crcs.at(range++) ^= share;
    for (const CrcFields::Field& field : fields_in(output.crcs, chunk.begin, chunk.end)) {
      if (is_within(output.crcs, field, chunk)) continue;
      blocks.insert({field.offset / kBlockSize, (field.offset + kCrcSize - 1) / kBlockSize});
    }
  }
  // Each is filled anew, since another machine's writes may not show here yet.
  Memory buffer = Memory::allocate(kBlockSize);
  for (const int64_t block : blocks) {
    io.check();
    const int64_t offset = block * kBlockSize;
    const int64_t count = std::min(kBlockSize, output.size - offset);
    output.fill(offset, buffer.span(0, count));
    for (const CrcFields::Field& field : fields_in(output.crcs, offset, offset + count))
      paint_crc(buffer.span(0, count), offset, field, crcs[field.range]);
    file.write(offset, buffer.span(0, round_up(count, kIoAlignment)));
  }
  file.finish();
}

}  // namespace shardkeep
