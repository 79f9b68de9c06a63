// Reads distrib_optim.pt, the distributed optimizer's buffers beside a rank's file.
#pragma once

#include "formats/megatron/buffers.h"
#include "formats/megatron/groups.h"
#include "formats/megatron/masters.h"

namespace shardkeep::megatron {

// Returns a rank's virtual stages with their masters and optimizer state. If it cannot, returns
// nothing, and says why.
std::optional<std::vector<Stage>> with_buffers(CheckpointBuilder& builder,
                                               std::vector<Stage> stages,
                                               const BufferCollector& buffers,
                                               const SavedGroups& groups, std::string& why);

// Under expert parallelism, a folder has weights whose buffer only another folder has. This gives
// them their masters and optimizer state.
void lend_masters(CheckpointBuilder& builder, std::vector<RankState>& ranks);

}  // namespace shardkeep::megatron
