// Reads and writes the checkpoints of PaddlePaddle and PaddleNLP.
#pragma once

#include "export/conversion.h"
#include "formats/hf/folder.h"

namespace shardkeep::paddle {

// The file names of a Unified Checkpoint.
constexpr hf::Naming kWeights{"model", ".safetensors", "config.json"};
constexpr hf::Naming kAdapter{"peft_model", ".safetensors", "config.json"};
constexpr hf::Naming kOptStates{"optimizer", ".safetensors", "config.json"};
constexpr hf::Naming kMasters{"master_weights", ".safetensors", "config.json"};

// Where AutoTrainer calls save_state_dict, within a checkpoint's folder.
constexpr const char* kTrainerFolder = "dist_ckpt";

// Marks the shards that Shardkeep writes. Paddle's own are recognized by the files beside them.
constexpr const char* kOwnMark = "paddle_unified_checkpoint";

// Opens a file of paddle.save, or a folder with one for each rank.
std::optional<Checkpoint> open_pickles(const std::shared_ptr<Store>& store, const std::string& path,
                                       const FileStatus& status);

// `path` is the folder. A shard or the index of the weights stands for all of those, and no more.
std::optional<Checkpoint> open_unified(const std::shared_ptr<Store>& store, const std::string& path,
                                       const FileStatus& status);
void write_unified(const Conversion& conversion);

// Opens what save_state_dict writes, or a trainer's folder with that in it.
std::optional<Checkpoint> open_distributed(const std::shared_ptr<Store>& store,
                                           const std::string& path, const FileStatus& status);
void write_distributed(const Conversion& conversion);
bool is_distributed_name(const std::string& name);

}  // namespace shardkeep::paddle
