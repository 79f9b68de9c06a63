// The optimizer in a rank's file, which has no names for its master weights and slots.
#pragma once

#include "catalog/builder.h"
#include "formats/tree/optimizer.h"

namespace shardkeep::megatron {

// Some fused optimizers count steps by group. Makes that a slot, unless there is one.
void add_step(tree::Node& slots, const tree::Node& settings);

struct Stage {
  tree::Node weights;
  tree::Optimizer optimizer;
};

// `stages` are the rank's virtual ones. Returns them with their masters and their optimizer state,
// or else nothing, and then says in `why` what the optimizer is.
std::optional<std::vector<Stage>> with_optimizer(CheckpointBuilder& builder,
                                                 std::vector<Stage> stages,
                                                 const tree::Node& optimizer, std::string& why);

}  // namespace shardkeep::megatron
