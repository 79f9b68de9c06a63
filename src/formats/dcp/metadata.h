// The metadata of a DCP folder: its keys, and where each chunk and value lies.
#pragma once

#include "catalog/builder.h"
#include "formats/tree/node.h"

namespace shardkeep::dcp {

// The attribute of the pickled object that holds a tree::Provenance.
constexpr const char* kProvenanceAttribute = "shardkeep";

// An archive of torch.save in a data file.
struct Place {
  uint32_t file = 0;  // In Metadata::files.
  int64_t offset = 0;
  int64_t length = 0;
};

struct Leaf {
  std::string key;
  std::vector<tree::Key> path;  // In the nested state. Numbers are positions in lists.
  std::optional<Spec> tensor;
  // A tensor's chunks, without the empty ones. A value has one chunk, whose box means nothing.
  std::map<Box, Place> chunks;
};

struct Metadata {
  struct File {
    std::string name;
    int64_t size;  // As far as its items reach.
  };
  std::vector<File> files;
  std::vector<Leaf> leaves;
  std::string provenance;  // Empty unless Shardkeep wrote it.

  // Adds what one file of metadata says. Where ranks have each saved a chunk, the first counts.
  void read(const SourceFile& part);

 private:
  friend class MetadataReader;
  std::unordered_map<std::string, uint32_t> file_numbers_;
  std::unordered_map<std::string, size_t> leaf_numbers_;
};

}  // namespace shardkeep::dcp
