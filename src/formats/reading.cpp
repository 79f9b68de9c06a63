#include "formats/reading.h"

#include "engine/audit.h"
#include "engine/read.h"
#include "formats/refusals.h"

namespace shardkeep {

void read_part(const Checkpoint& checkpoint, std::string_view name, const Item& item,
               const Box& box, DType dtype, std::byte* to, const Engine& engine) {
  check_readable(checkpoint, name);
  const Sources& plain = checkpoint.sources;
  if (plain.files.empty() || !plain.files[0].seals)
    return read_box(plain, name, item, box, dtype, to, engine);
  const Sources audited = Audit::of(plain);
  read_box(audited, name, item, box, dtype, to, engine);
  std::vector<Audit::Open> seals = audited.audit->open_seals();
  std::erase_if(seals, [](const Audit::Open& open) { return open.unread > kBlockSize; });
  audited.audit->complete(audited, seals, engine);
}

}  // namespace shardkeep
