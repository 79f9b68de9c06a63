// The ranges of a file that have a CRC-32: the members of its zip archives.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "base/mutex.h"

namespace shardkeep {

struct CrcRange {
  int64_t begin = 0;
  int64_t end = 0;
  uint32_t crc = 0;
};

// A reader adds a range no later than it gives out a piece that lies in it. Thread-safe.
class CrcRanges {
 public:
  // Adding one twice does no harm. Fails if it overlaps another.
  void add(const CrcRange& crc_range);
  std::vector<CrcRange> meeting(int64_t begin, int64_t end) const;

 private:
  mutable Mutex mutex_;
  std::map<int64_t, CrcRange> by_end_ SK_GUARDED_BY(mutex_);
};

}  // namespace shardkeep
