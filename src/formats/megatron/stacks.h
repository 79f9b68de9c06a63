// Takes apart the layers and experts that Megatron-Core's keys stack, and joins gate and up.
#pragma once

#include "catalog/builder.h"

namespace shardkeep::megatron {

std::vector<Entry> unstacked_entries(CheckpointBuilder& builder, const std::vector<Entry>& stacks);

// The same for the entries that the builder has so far.
void unstack_all(CheckpointBuilder& builder);

}  // namespace shardkeep::megatron
