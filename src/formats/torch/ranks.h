// Reads a checkpoint that has one file of torch.save for each rank, as verl and SkyRL leave.
#pragma once

#include "catalog/builder.h"

namespace shardkeep::torch {

constexpr const char* kRanksFormat = "torch-ranks";

// `path` is the folder or any rank's file, or the folder of such a trainer's step or run.
std::optional<Checkpoint> open_ranks(const std::shared_ptr<Store>& store, const std::string& path,
                                     const FileStatus& status);

// verl records only a few settings of a LoRA run. Returns the path of that record, and the text of
// an adapter_config.json for PEFT that follows from it and from the weights' names. Both are
// empty if there is no record.
std::pair<std::string, std::string> lora_config(Store& store, const Checkpoint& checkpoint);

}  // namespace shardkeep::torch
