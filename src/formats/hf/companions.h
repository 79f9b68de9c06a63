// What a Trainer, or Accelerate, saves beside the weights.
#pragma once

#include "catalog/builder.h"
#include "formats/tree/node.h"

namespace shardkeep::hf {

constexpr const char* kTrainerState = "trainer_state.json";

// Also sets the checkpoint's step.
tree::Node read_trainer_state(CheckpointBuilder& builder, const std::string& path);
std::string trainer_state_text(const tree::Node& state);

// The names of those that `folder` has.
std::vector<std::string> companions_in(Store& store, const std::string& folder);

// Adds each under its top-level key, unless `root` has that. The weights are of use without them,
// so one that cannot be read is only a gap.
void add_companions(CheckpointBuilder& builder, const std::string& folder, tree::Node& root);

}  // namespace shardkeep::hf
