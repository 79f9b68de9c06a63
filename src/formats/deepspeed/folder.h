// A folder that DeepSpeed's save_checkpoint or ds_to_universal wrote, as a checkpoint.
#pragma once

#include "export/conversion.h"

namespace shardkeep::deepspeed {

// In a universal folder that Shardkeep wrote, optimizer_state.pt lists the slots under this key.
constexpr const char* kSlotsKey = "shardkeep_slots";

// The folder of a tag, a file in it, or the folder above with a `latest` that names it.
std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status);

// As a universal folder.
void convert(const Conversion& conversion);

}  // namespace shardkeep::deepspeed
