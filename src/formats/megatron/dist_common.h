// What a torch_dist folder has beside its tensors: common.pt, as Megatron's training code reads it.
#pragma once

#include "export/conversion.h"
#include "formats/tree/node.h"

namespace shardkeep::megatron {

// What the loading job is like. The source's sizes say it, or the user's settings.
struct LoadingJob {
  bool stacks_layers = true;
  bool has_distributed_optimizer = true;
  bool has_expert_optimizer = false;
};

// Fails if the source has an optimizer that Megatron could not take.
tree::Node common_state(const Conversion& conversion, const LoadingJob& job);

}  // namespace shardkeep::megatron
