// Lays out the files of a DCP folder, as if one rank had saved it.
#pragma once

#include <deque>

#include "formats/dcp/metadata.h"
#include "formats/torch/pickler.h"

namespace shardkeep::dcp {

class FolderWriter {
 public:
  // Unless it is told otherwise, it writes the dtypes that the conversion asks for.
  explicit FolderWriter(const Conversion& conversion,
                        torch::ArchiveWriter::DTypeChoice dtype_of = {});

  // With a `stack`, the key's tensor has those dimensions first, and this is the one at `index`.
  // The members of a stack must be added one after another.
  void add_tensor(const std::vector<tree::Key>& path, const tree::Node& tensor,
                  const Dims& stack = {}, const Dims& index = {});
  void add_value(const std::vector<tree::Key>& path, const tree::Node& value);

  // Each file's name gets `prefix`. This writer must live until they are published.
  void add_to(FolderOutput& output, const std::string& prefix, const std::string& provenance) const;

 private:
  Leaf& add_leaf(const std::vector<tree::Key>& path);
  template <typename... What>
  Place place(const What&... what);

  const Conversion& conversion_;
  torch::ArchiveWriter::DTypeChoice dtype_of_;
  std::vector<Leaf> leaves_;
  std::set<std::string> keys_;
  std::deque<torch::ArchiveWriter> files_;
};

}  // namespace shardkeep::dcp
