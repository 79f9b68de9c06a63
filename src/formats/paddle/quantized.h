// Reads Adam's moments as a Unified Checkpoint stores them under ckpt_quant_stage.
#pragma once

#include "catalog/builder.h"
#include "formats/tree/node.h"

namespace shardkeep::paddle {

// Replaces a file's moments and their scales by float32 tensors that are computed when read.
void dequantize(CheckpointBuilder& builder, tree::Node& file);

}  // namespace shardkeep::paddle
