// One safetensors file as a checkpoint: every tensor whole.
#pragma once

#include "catalog/builder.h"
#include "encoding/safetensors_header.h"
#include "export/conversion.h"
#include "formats/tree/node.h"

namespace shardkeep::safetensors {

// The metadata key under which torch.distributed.checkpoint has the offsets of a rank's chunks.
constexpr const char* kChunksKey = "DCP_SHARDING_INFO";

// A file that `convert` wrote reopens under its own names, with its values and its step. Any
// other is taken for weights, and appears under "model/".
std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status);

// Of a file that should be in this format.
Header header_of(const SourceFile& part);

Item item_of(const SourceFile& part, const Header::Tensor& tensor);

// By key. Nothing for a file without them.
std::map<std::string, Dims> chunk_offsets(const SourceFile& part, const Header& header);

// Its tensors, and the further names that its metadata gives them. Fails if they are only chunks.
tree::Node weights_of(const SourceFile& part, const Header& header);

void convert(const Conversion& conversion);

}  // namespace shardkeep::safetensors
