// The checkpoints of PaddlePaddle and PaddleNLP.
#pragma once

#include "export/conversion.h"
#include "formats/hf/folder.h"

namespace shardkeep::paddle {

// Those of a Unified Checkpoint.
constexpr hf::Naming kWeights{"model", ".safetensors", "config.json"};
constexpr hf::Naming kAdapter{"peft_model", ".safetensors", "config.json"};
constexpr hf::Naming kSlots{"optimizer", ".safetensors", "config.json"};
constexpr hf::Naming kMasters{"master_weights", ".safetensors", "config.json"};

// In the header of each shard that is written here. Paddle's own are told by the files beside them.
constexpr const char* kOwnMark = "paddle_unified_checkpoint";

// A file of paddle.save, or a folder with one for each rank.
std::optional<Checkpoint> open_pickles(const std::shared_ptr<Store>& store, const std::string& path,
                                       const FileStatus& status);

// The folder. A shard or the index of the weights stands for all of those, and no more.
std::optional<Checkpoint> open_unified(const std::shared_ptr<Store>& store, const std::string& path,
                                       const FileStatus& status);
void write_unified(const Conversion& conversion);

// What save_state_dict writes, or a trainer's folder with that in it.
std::optional<Checkpoint> open_distributed(const std::shared_ptr<Store>& store,
                                           const std::string& path, const FileStatus& status);
void write_distributed(const Conversion& conversion);
bool is_distributed_name(const std::string& name);

}  // namespace shardkeep::paddle
