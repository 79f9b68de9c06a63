#include "formats/megatron/stacks.h"

#include "guide/translate.h"

namespace shardkeep::megatron {

std::vector<Entry> unstacked_entries(CheckpointBuilder& builder, const std::vector<Entry>& stacks) {
  Deriver deriver(builder.checkpoint().sources);
  GuideWarnings none;
  const Guide guide(builtin_guide("megatron-stacks").value_or(GuideText()));
  return translate(stacks, guide, Direction::kForward, deriver, none);
}

void unstack_all(CheckpointBuilder& builder) {
  for (Entry& entry : unstacked_entries(builder, builder.take_entries()))
    builder.add(std::move(entry.name), std::move(entry.item));
}

}  // namespace shardkeep::megatron
