// Reads the master weights and the optimizer state from each kind of DeepSpeed checkpoint.
#pragma once

#include "formats/deepspeed/partitions.h"

namespace shardkeep::deepspeed {

// Stages 1 to 3 and BF16_Optimizer, from the optimizer file of each rank.
Training read_zero(CheckpointBuilder& builder, const Partitions& partitions, const Model& model);

// From the folder of each parameter. `model` is that of the first model-parallel rank.
Training read_universal(CheckpointBuilder& builder, const TagFiles& files, const Model& model,
                        bool is_model_parallel);

// Stage 0, from `state` in the model file.
Training read_unsharded(CheckpointBuilder& builder, const Model& model, tree::Node state);

// What stage 3 has in the model file of each rank: the frozen parameters, which it returns, and the
// buffers, which it replaces in `model` where they differ.
std::vector<std::pair<std::string, Item>> read_rank_models(CheckpointBuilder& builder,
                                                           const RankFileSet& files, Model& model);

}  // namespace shardkeep::deepspeed
