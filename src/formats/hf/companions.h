// Reads what a Trainer, or Accelerate, saves beside the weights.
#pragma once

#include "catalog/builder.h"
#include "formats/tree/node.h"

namespace shardkeep::hf {

constexpr const char* kTrainerState = "trainer_state.json";

std::string trainer_state_text(const tree::Node& state);

// Returns the names of such files that `folder` has.
std::vector<std::string> companions_in(Store& store, const std::string& folder);

// Reads the file at `path` into `root`, under `key`. `read` is for all but the trainer's state. The
// weights are usable without it, so a file that cannot be read is only noted as a gap.
void add_companion(CheckpointBuilder& builder, const std::string& path, const std::string& key,
                   tree::Node (*read)(CheckpointBuilder&, const SourceFile&), tree::Node& root);
// Adds each of them, unless `root` has its key.
void add_companions(CheckpointBuilder& builder, const std::string& folder, tree::Node& root);

}  // namespace shardkeep::hf
