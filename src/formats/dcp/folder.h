// Reads and writes the folders of torch.distributed.checkpoint (DCP).
#pragma once

#include "catalog/builder.h"
#include "export/conversion.h"
#include "formats/tree/node.h"

namespace shardkeep::dcp {

constexpr const char* kMetadataName = ".metadata";
constexpr const char* kDataSuffix = ".distcp";

// Returns whether `root` is the state of a format that is built on DCP, and adds it if so.
using Dialect = bool (*)(CheckpointBuilder& builder, tree::Node& root);

// `path` is the folder, or one of its files.
std::optional<Checkpoint> open_with(const std::shared_ptr<Store>& store, const std::string& path,
                                    const FileStatus& status, Dialect dialect);

struct Contents {
  tree::Node root;
  std::string provenance;  // Empty unless Shardkeep wrote it.
};

// Reads a DCP folder for a format that is built on DCP.
Contents read_folder(CheckpointBuilder& builder, const std::string& folder);

// Whether it is "shard-<rank + 1>-model-<i>-of-<n>.safetensors", as HuggingFaceStorageWriter names.
bool is_shard_name(const std::string& name);
Checkpoint open_shards(const std::shared_ptr<Store>& store, const std::string& folder,
                       const std::vector<std::string>& names);

// ".metadata", or "__<rank>.metadata" where each rank writes its own.
bool is_metadata_name(const std::string& name);

void write(const Conversion& conversion);

}  // namespace shardkeep::dcp
