// Compares a live Megatron model with a config or a checkpoint, in what no shape shows.
#pragma once

#include "catalog/checkpoint.h"

namespace shardkeep {

// `record` is the model's file `megatron`, and `config` is transformers'. Returns words such as
// "rope_theta is 500, but the config has 10000", if the two compute differently.
std::optional<std::string> differing_setting(const std::string& record, const std::string& config);

// Fails if the weights of `checkpoint` would mean something else in a model with these sizes.
void check_same_meaning(const Checkpoint& checkpoint, const Sizes& sizes);

// The same for a checkpoint whose config has the `configured` sizes.
void check_same_heads(const Checkpoint& checkpoint, const Sizes& configured, const Sizes& sizes);

}  // namespace shardkeep
