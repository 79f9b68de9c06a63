#include "load/crc_check.h"

#include "base/wire.h"

namespace shardkeep {

void check_crcs_together(const Sources& verified, Group& group, const IoOptions& io,
                         const Phase& phase) {
  using Place = std::pair<uint32_t, int64_t>;
  const auto is_costly = [](const CrcVerifier::Open& open) { return open.unread > 64 * kKiB; };
  std::vector<CrcVerifier::Open> crc_ranges = verified.verifier->open_crc_ranges();
  WireWriter costly;
  for (const CrcVerifier::Open& open : crc_ranges) {
    if (!is_costly(open)) continue;
    costly.put(open.source);
    costly.put(open.crc_range.begin);
  }
  // Each range is checked by one of the ranks that have read from it, chosen by a hash.
  std::map<Place, std::pair<uint64_t, int>> lots;
  for (const Collapsed& message : gather_distinct(group, costly.take(), phase)) {
    for (WireReader in(message.bytes); !in.done();) {
      const Place place{in.get<uint32_t>(), in.get()};
      const uint64_t seed = mix(place.first, static_cast<uint64_t>(place.second));
      const int rank = message.ranks[seed % message.ranks.size()];
      const std::pair lot(mix(seed, static_cast<uint64_t>(rank)), rank);
      auto& best = lots.try_emplace(place, lot).first->second;
      best = std::min(best, lot);
    }
  }
  std::erase_if(crc_ranges, [&](const CrcVerifier::Open& open) {
    return is_costly(open) && lots.at({open.source, open.crc_range.begin}).second != group.rank();
  });
  run_collectively(group, phase, [&] { verified.verifier->complete(verified, crc_ranges, io); });
}

}  // namespace shardkeep
