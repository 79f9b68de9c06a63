// Reads and writes one file of torch.save.
#pragma once

#include "catalog/builder.h"
#include "export/conversion.h"
#include "formats/tree/node.h"

namespace shardkeep::torch {

std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status);

// Reads all that a file of a larger checkpoint holds.
tree::Node read_state(CheckpointBuilder& builder, const SourceFile& part);

void write(const Conversion& conversion);

}  // namespace shardkeep::torch
