// Reads and writes one safetensors file, in which every tensor is whole.
#pragma once

#include "catalog/builder.h"
#include "encoding/safetensors_header.h"
#include "engine/output.h"
#include "export/conversion.h"
#include "formats/tree/node.h"

namespace shardkeep::safetensors {

// The metadata key under which torch.distributed.checkpoint has the offsets of a rank's chunks.
constexpr const char* kChunksKey = "DCP_SHARDING_INFO";

// A file that `write` wrote reopens under its own names, with its values and its step. Any
// other is taken for weights, and appears under "model/".
std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status);

// Reads the header. Fails unless the file is in this format.
Header header_of(const SourceFile& part);

// Returns the offsets under kChunksKey by tensor; none if the file has no such key.
std::map<std::string, Dims> chunk_offsets(const SourceFile& part, const Header& header);

// Returns the tensors, and the further names that the metadata gives them. Fails on mere chunks.
tree::Node weights_of(const SourceFile& part, const Header& header);

struct TensorToWrite {
  Listed tensor;
  DType dtype;
  DType tag = dtype;  // What the header calls that dtype.
};
// Lays out a file, with the widest dtypes first so that every tensor is aligned.
Output file_of(std::string name, std::vector<TensorToWrite> tensors, const Metadata& metadata,
               std::shared_ptr<const Sources> sources);

void write(const Conversion& conversion);

}  // namespace shardkeep::safetensors
