#include "engine/crc_verifier.h"

#include <algorithm>
#include <atomic>

#include "base/text.h"
#include "kernels/crc32.h"

namespace shardkeep {
namespace {

// The part of a CRC range that one task reads.
struct CrcSlice {
  size_t crc_range;
  int64_t begin;
  int64_t end;
};

void add_slices(std::vector<CrcSlice>& slices, size_t crc_range, int64_t begin, int64_t end) {
  constexpr int64_t kSliceBytes = 8 * kMiB;
  for (; begin < end; begin += kSliceBytes)
    slices.push_back({crc_range, begin, std::min(begin + kSliceBytes, end)});
}

// Calls `take(slice, offset, bytes)` with all bytes of each slice, on several threads.
template <typename Open, typename Take>
void read_slices(const std::vector<CrcSlice>& slices, bool is_remote, const IoOptions& io,
                 const Open& open, const Take& take) {
  constexpr int64_t kLeast = 256 * kKiB;
  // Each read of remote storage is a request.
  const int64_t size = is_remote ? std::clamp(io.max_memory / 16, kLeast, 8 * kMiB) : kLeast;
  const auto workers = static_cast<int>(
      std::clamp<int64_t>(io.max_memory / 2 / size, 1, std::max(is_remote ? 8 : 4, io.threads)));
  std::vector<std::vector<std::byte>> buffers(static_cast<size_t>(workers));
  run_tasks(io, std::ssize(slices), workers, [&](int64_t index, int worker) {
    const CrcSlice& slice = slices[static_cast<size_t>(index)];
    std::vector<std::byte>& buffer = buffers[static_cast<size_t>(worker)];
    buffer.resize(static_cast<size_t>(size));
    const auto file = open(slice);
    for (int64_t at = slice.begin; at < slice.end; at += size) {
      const std::span bytes(buffer.data(), static_cast<size_t>(std::min(size, slice.end - at)));
      file->read(at, bytes);
      take(slice, at, bytes);
    }
  });
}

}  // namespace

Sources CrcVerifier::of(const Sources& sources) {
  Sources verified = sources;
  verified.verifier = std::make_shared<CrcVerifier>();
  return verified;
}

std::vector<CrcVerifier::Range> CrcVerifier::Tally::unclaimed(int64_t begin, int64_t end) const {
  std::vector<Range> ranges;
  auto next = claimed.upper_bound(begin);
  if (next != claimed.begin()) begin = std::max(begin, std::prev(next)->second);
  for (; next != claimed.end() && next->first < end; ++next) {
    ranges.emplace_back(begin, next->first);
    begin = next->second;
  }
  if (begin < end) ranges.emplace_back(begin, end);
  return ranges;
}

void CrcVerifier::Tally::claim(Range range) {
  if (const auto after = claimed.extract(range.second)) range.second = after.mapped();
  const auto next = claimed.lower_bound(range.first);
  if (next != claimed.begin() && std::prev(next)->second == range.first) {
    std::prev(next)->second = range.second;
  } else {
    claimed.insert(next, range);
  }
}

void CrcVerifier::take(const Sources& sources, uint32_t source, int64_t offset,
                       std::span<const std::byte> bytes, std::string_view name) {
  if (all_ != nullptr) return all_->verifier->take(*all_, first_ + source, offset, bytes, name);
  constexpr size_t kMostNames = 9;
  const Source& file = sources.files[source];
  const int64_t end = offset + std::ssize(bytes);
  for (const CrcRange& crc_range : file.crc_ranges->meeting(offset, end)) {
    MutexLock lock(mutex_);
    Tally& tally = tallies_[{source, crc_range.begin}];
    tally.crc_range = crc_range;
    if (!name.empty() && tally.names.size() < kMostNames && !tally.names.contains(name)) {
      tally.names.emplace(name);
    }
    const auto ranges =
        tally.unclaimed(std::max(offset, crc_range.begin), std::min(end, crc_range.end));
    for (const Range& range : ranges) tally.claim(range);
    lock.unlock();
    uint32_t crc = 0;
    int64_t count = 0;
    for (const auto& [first, last] : ranges) {
      const auto part =
          bytes.subspan(static_cast<size_t>(first - offset), static_cast<size_t>(last - first));
      crc ^= crc32_share(crc32_of(part), crc_range.end - last);
      count += last - first;
    }
    lock.lock();
    tally.crc ^= crc;
    tally.counted += count;
    if (tally.counted < crc_range.end - crc_range.begin || tally.crc == crc_range.crc) continue;
    const std::vector<std::string> names(tally.names.begin(), tally.names.end());
    fail(Fault::kDamaged, "cannot read {}{}: {} ({}) is damaged: bytes {} to {} fail their CRC",
         quote_some(std::span(names).first(std::min(names.size(), kMostNames - 1))),
         names.size() == kMostNames ? " and others" : "", quote(file.path), file.role,
         crc_range.begin, crc_range.end);
  }
}

std::vector<CrcVerifier::Open> CrcVerifier::open_crc_ranges() const {
  const MutexLock lock(mutex_);
  std::vector<Open> open;
  for (const auto& [place, tally] : tallies_) {
    const int64_t unread = tally.crc_range.end - tally.crc_range.begin - tally.counted;
    if (unread > 0 || tally.crc != tally.crc_range.crc)
      open.push_back({place.first, tally.crc_range, unread});
  }
  return open;
}

void CrcVerifier::adopt(const Sources& sources, const Open& open) {
  sources.files.at(open.source).crc_ranges->add(open.crc_range);
  const MutexLock lock(mutex_);
  tallies_[{open.source, open.crc_range.begin}].crc_range = open.crc_range;
}

void CrcVerifier::complete(const Sources& sources, std::span<const Open> crc_ranges,
                           const IoOptions& io) {
  std::vector<CrcSlice> slices;
  for (size_t i = 0; i < crc_ranges.size(); ++i) {
    const CrcRange& crc_range = crc_ranges[i].crc_range;
    const MutexLock lock(mutex_);
    const Tally& tally = tallies_.at({crc_ranges[i].source, crc_range.begin});
    for (const auto& [begin, end] : tally.unclaimed(crc_range.begin, crc_range.end)) {
      add_slices(slices, i, begin, end);
    }
  }
  const bool is_remote =
      !slices.empty() && sources.store->is_remote(sources.files[crc_ranges[0].source].path);
  read_slices(
      slices, is_remote, io,
      [&](const CrcSlice& slice) {
        return open_source(*sources.store, sources.files[crc_ranges[slice.crc_range].source]);
      },
      [&](const CrcSlice& slice, int64_t offset, std::span<const std::byte> bytes) {
        take(sources, crc_ranges[slice.crc_range].source, offset, bytes, "");
      });
}

std::vector<CrcRange> find_broken_ranges(Files& store, const Source& source, int64_t begin,
                                         int64_t end, const IoOptions& io) {
  const auto file = open_source(store, source);
  std::vector<CrcRange> crc_ranges = source.crc_ranges->meeting(begin, end);
  std::erase_if(crc_ranges, [&](const CrcRange& crc_range) { return crc_range.begin < begin; });
  std::vector<CrcSlice> slices;
  int64_t unchecked = end - begin;
  for (size_t i = 0; i < crc_ranges.size(); ++i) {
    add_slices(slices, i, crc_ranges[i].begin, crc_ranges[i].end);
    unchecked -= crc_ranges[i].end - crc_ranges[i].begin;
  }
  std::vector<std::atomic<uint32_t>> crcs(crc_ranges.size());
  read_slices(
      slices, store.is_remote(source.path), io, [&](const CrcSlice&) { return file.get(); },
      [&](const CrcSlice& slice, int64_t offset, std::span<const std::byte> bytes) {
        const int64_t after = crc_ranges[slice.crc_range].end - offset - std::ssize(bytes);
        crcs[slice.crc_range] ^= crc32_share(crc32_of(bytes), after);
        io.advance(std::ssize(bytes));
      });
  io.advance(std::max<int64_t>(unchecked, 0));
  std::vector<CrcRange> broken;
  for (size_t i = 0; i < crc_ranges.size(); ++i) {
    if (crcs[i] != crc_ranges[i].crc) broken.push_back(crc_ranges[i]);
  }
  return broken;
}

}  // namespace shardkeep
