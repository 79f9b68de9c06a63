// Writes a nested state as torch.save does, such that torch.load takes it under weights_only.
#pragma once

#include <map>

#include "encoding/pickle/writer.h"
#include "encoding/zip/writer.h"
#include "export/atomic_output.h"
#include "export/conversion.h"
#include "formats/tree/node.h"

namespace shardkeep::torch {

// The member of an archive that holds a tree::Provenance.
constexpr const char* kProvenanceName = "shardkeep.json";

// Lays out one file, which may hold several archives.
class ArchiveWriter {
 public:
  using DTypeChoice = std::function<DType(const Spec&)>;
  // Unless it is told otherwise, it writes the dtypes that the conversion asks for.
  explicit ArchiveWriter(const Conversion& conversion, DTypeChoice dtype_of = {})
      : conversion_(conversion), dtype_of_(std::move(dtype_of)) {}

  // Tied tensors share a storage.
  zip::Writer::Extent add(const tree::Node& node, std::string_view provenance = "");
  // Adds a box of a tensor, as a tensor of its own.
  zip::Writer::Extent add(const tree::Node& tensor, const Box& box);

  int64_t size() const { return zip_.size(); }
  // This writer must outlive the result.
  Output output(std::string name) const {
    return zip_.output(std::move(name), conversion_.source->sources, items_);
  }

 private:
  void write_tensor(pickle::Writer& out, const tree::Node& tensor, const Box& box);
  zip::Writer::Extent finish(pickle::Writer out, std::string_view provenance);

  const Conversion& conversion_;
  DTypeChoice dtype_of_;
  zip::Writer zip_;
  std::vector<Listed> items_;
  // Of the archive that is being added.
  std::vector<ImageBox> storages_;
  std::map<std::pair<const Content*, int64_t>, size_t> keys_;
};

// A file for a FolderOutput.
Output archive_file(const Conversion& conversion, std::string name, const tree::Node& node,
                    ArchiveWriter::DTypeChoice dtype_of = {});

using NodeWriter = std::function<void(const tree::Node&)>;
void write_node(pickle::Writer& out, const tree::Node& node, const NodeWriter& write_tensor);

void write_size(pickle::Writer& out, const Dims& dims);

}  // namespace shardkeep::torch
