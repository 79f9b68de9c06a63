#include "catalog/reading.h"

#include "catalog/refusals.h"
#include "engine/crc_verifier.h"
#include "engine/read.h"

namespace shardkeep {

void read_part(const Checkpoint& checkpoint, std::string_view name, const Item& item,
               const Box& box, DType dtype, std::byte* to, const IoOptions& io) {
  check_readable(checkpoint, name);
  const Sources& plain = checkpoint.sources;
  if (plain.files.empty() || !plain.files[0].crc_ranges)
    return read_box(plain, name, item, box, dtype, to, io);
  const Sources verified = CrcVerifier::of(plain);
  read_box(verified, name, item, box, dtype, to, io);
  std::vector<CrcVerifier::Open> crc_ranges = verified.verifier->open_crc_ranges();
  std::erase_if(crc_ranges, [](const CrcVerifier::Open& open) { return open.unread > kBlockSize; });
  verified.verifier->complete(verified, crc_ranges, io);
}

}  // namespace shardkeep
