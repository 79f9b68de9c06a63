// Checks the seals that an operation reads from. A seal may span gigabytes and many tensors, so its
// CRC is put together from the reads as they come, and only what is left is read for its sake.
#pragma once

#include <set>

#include "engine/io_options.h"
#include "engine/source.h"

namespace shardkeep {

class CrcVerifier {
 public:
  // A seal that has been read in part.
  struct Open {
    uint32_t source = 0;
    CrcRange seal;
    int64_t unread = 0;
  };

  // A copy of `sources` whose reads report to a new audit.
  static Sources of(const Sources& sources);

  // Takes bytes that were read for the tensor `name`. Thread-safe. Fails if they complete a seal
  // that does not hold.
  void take(const Sources& sources, uint32_t source, int64_t offset,
            std::span<const std::byte> bytes, std::string_view name);

  // Those that have been read from, and not been seen to hold. By source and offset. Thread-safe.
  std::vector<Open> open_crc_ranges() const;

  // These are for when the reads have ended.
  // Takes on a seal that another process has read in part.
  void adopt(const Sources& sources, const Open& open);
  // Reads the rest of each of `crc_ranges`, and fails if one does not hold.
  void complete(const Sources& sources, std::span<const Open> crc_ranges, const IoOptions& io);
  void complete(const Sources& sources, const IoOptions& io) {
    complete(sources, open_crc_ranges(), io);
  }

 private:
  using Range = std::pair<int64_t, int64_t>;
  struct Tally {
    CrcRange seal;
    std::map<int64_t, int64_t> claimed;  // Ends by beginnings, merged.
    int64_t counted = 0;
    uint32_t crc = 0;
    std::set<std::string, std::less<>> names;

    std::vector<Range> unclaimed(int64_t begin, int64_t end) const;
    void claim(Range range);
  };

  mutable std::mutex mutex_;
  std::map<std::pair<uint32_t, int64_t>, Tally> tallies_;
};

// Reads the seals of a file that start from `begin` to `end`, and returns those that do not hold.
std::vector<CrcRange> find_broken_ranges(Files& store, const Source& source, int64_t begin,
                                         int64_t end, const IoOptions& io);

}  // namespace shardkeep
