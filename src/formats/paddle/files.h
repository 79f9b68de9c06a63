// Reads one file of Paddle's as a nested state. Paddle has no uint16, and tags bfloat16 as that.
#pragma once

#include "catalog/builder.h"
#include "formats/tree/node.h"

namespace shardkeep::paddle {

// The table in a flat state_dict, from each key to the static name of its tensor.
constexpr std::string_view kNameTable = "StructuredToParameterName@@";

// Reads a pickle of paddle.save, or safetensors. The `text` of a tensor's node is its static name,
// if the file has that.
tree::Node read_file(CheckpointBuilder& builder, const SourceFile& part);

// The same, but it fails unless the file holds a dict.
tree::Node read_dict(CheckpointBuilder& builder, const SourceFile& part);

}  // namespace shardkeep::paddle
