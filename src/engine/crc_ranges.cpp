#include "engine/crc_ranges.h"

#include "base/error.h"

namespace shardkeep {

void CrcRanges::add(const CrcRange& crc_range) {
  if (crc_range.begin == crc_range.end) return;
  const MutexLock lock(mutex_);
  const auto next = by_end_.upper_bound(crc_range.begin);
  if (next == by_end_.end() || next->second.begin >= crc_range.end) {
    by_end_.emplace_hint(next, crc_range.end, crc_range);
  } else if (next->second.begin != crc_range.begin || next->second.end != crc_range.end) {
    fail(Fault::kDamaged, "two members overlap at byte {}", crc_range.begin);
  }
}

std::vector<CrcRange> CrcRanges::meeting(int64_t begin, int64_t end) const {
  const MutexLock lock(mutex_);
  std::vector<CrcRange> found;
  for (auto at = by_end_.upper_bound(begin); at != by_end_.end() && at->second.begin < end; ++at) {
    found.push_back(at->second);
  }
  return found;
}

}  // namespace shardkeep
