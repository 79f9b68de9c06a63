// Works out which parameter lies where in the distributed optimizer's buffers, which have no names.
//
// Each weight is its master, rounded. So a buffer is read from its start, and the weight that has
// the next values is the next parameter. Where weights are equal, the order of registration decides
// among those of the neighbouring layers. Whatever leaves a choice is refused.
#pragma once

#include "formats/megatron/shard_finder.h"

namespace shardkeep::megatron {

// For each weight, its master and optimizer state in its own shape; empty if it is not trained.
using NamedStates = std::vector<std::map<std::string, Item>>;

// If the layout cannot be proved, returns nothing, and says in `why` what is in doubt.
std::optional<NamedStates> states_in_buffers(CheckpointBuilder& builder,
                                             const BufferCollector& buffers,
                                             const std::vector<NamedWeight>& weights,
                                             const RegistrationOrder& order, std::string& why);

}  // namespace shardkeep::megatron
