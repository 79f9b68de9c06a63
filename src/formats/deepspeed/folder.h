// Reads the folders of DeepSpeed's save_checkpoint and ds_to_universal, and writes universal ones.
#pragma once

#include "export/conversion.h"

namespace shardkeep::deepspeed {

// Under this key, Shardkeep lists the kinds of optimizer state in optimizer_state.pt.
constexpr const char* kOptStatesKey = "shardkeep_slots";

// `path` is the folder of a tag, a file in it, or the folder above with a `latest` that names it.
std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status);

// Writes a universal folder.
void write(const Conversion& conversion);

}  // namespace shardkeep::deepspeed
