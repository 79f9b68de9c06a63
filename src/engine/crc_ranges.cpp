#include "engine/crc_ranges.h"

#include "base/error.h"

namespace shardkeep {

void CrcRanges::add(const CrcRange& seal) {
  if (seal.begin == seal.end) return;
  const std::scoped_lock lock(mutex_);
  const auto next = by_end_.upper_bound(seal.begin);
  if (next == by_end_.end() || next->second.begin >= seal.end) {
    by_end_.emplace_hint(next, seal.end, seal);
  } else if (next->second.begin != seal.begin || next->second.end != seal.end) {
    fail(Fault::kDamaged, "two members overlap at byte {}", seal.begin);
  }
}

std::vector<CrcRange> CrcRanges::meeting(int64_t begin, int64_t end) const {
  const std::scoped_lock lock(mutex_);
  std::vector<CrcRange> found;
  for (auto at = by_end_.upper_bound(begin); at != by_end_.end() && at->second.begin < end; ++at) {
    found.push_back(at->second);
  }
  return found;
}

}  // namespace shardkeep
