// Checks the CRC ranges that an operation reads from. One may span gigabytes, so its CRC is put
// together from the reads as they come, and only the rest is read just for the check.
#pragma once

#include <set>

#include "base/mutex.h"
#include "engine/io_options.h"
#include "engine/source.h"

namespace shardkeep {

class CrcVerifier {
 public:
  // A CRC range that has been read in part.
  struct Open {
    uint32_t source = 0;
    CrcRange crc_range;
    int64_t unread = 0;
  };

  CrcVerifier() = default;
  // For sources that are those of `all` from `first` on. It only passes what it takes to the
  // verifier of `all`, which must outlive it.
  CrcVerifier(const Sources& all, uint32_t first) : all_(&all), first_(first) {}

  // Returns a copy of `sources` whose reads report to a new verifier.
  static Sources of(const Sources& sources);

  // Takes bytes that were read for the tensor `name`. Thread-safe. Fails if they complete a range
  // whose CRC is wrong.
  void take(const Sources& sources, uint32_t source, int64_t offset,
            std::span<const std::byte> bytes, std::string_view name);

  // Returns the ranges that were read from but not found valid, by source and offset. Thread-safe.
  std::vector<Open> open_crc_ranges() const;

  // Call the rest only after the reads have ended. `adopt` takes over a range that another process
  // has read in part.
  void adopt(const Sources& sources, const Open& open);
  // Reads the rest of each of `crc_ranges`, and fails if a CRC is wrong.
  void complete(const Sources& sources, std::span<const Open> crc_ranges, const IoOptions& io);
  void complete(const Sources& sources, const IoOptions& io) {
    complete(sources, open_crc_ranges(), io);
  }

 private:
  using Range = std::pair<int64_t, int64_t>;
  struct Tally {
    CrcRange crc_range;
    std::map<int64_t, int64_t> claimed;  // Ends by beginnings, merged.
    int64_t counted = 0;
    uint32_t crc = 0;
    std::set<std::string, std::less<>> names;

    std::vector<Range> unclaimed(int64_t begin, int64_t end) const;
    void claim(Range range);
  };

  const Sources* all_ = nullptr;
  uint32_t first_ = 0;
  mutable Mutex mutex_;
  std::map<std::pair<uint32_t, int64_t>, Tally> tallies_ SK_GUARDED_BY(mutex_);
};

// Reads the CRC ranges that start from `begin` to `end`, and returns those that are wrong.
std::vector<CrcRange> find_broken_ranges(Files& store, const Source& source, int64_t begin,
                                         int64_t end, const IoOptions& io);

}  // namespace shardkeep
