// Makes the output of a conversion appear completely or not at all.
#pragma once

#include "engine/output.h"
#include "export/conversion.h"

namespace shardkeep {

// Fails if `path` is or leads to a device, a pipe or a socket, or is a link to nothing.
void refuse_special_file(Store& store, const std::string& path);

// Fails, before any work is done, unless the output may be a file at that path.
void check_file_destination(const Conversion& conversion);

// Writes one file to the conversion's path. The name in `file` is ignored.
void write_whole_file(const Conversion& conversion, Output file);

// Collects the files of a folder. What they are filled from must live until they are published.
class FolderOutput {
 public:
  using Picker = std::function<bool(const std::string& name)>;

  // Fails unless the output may be a folder at that path.
  explicit FolderOutput(const Conversion& conversion);

  void add(Output file);
  void add(const std::string& name, std::string_view text);
  // These are written several at a time, so that small ones do not wait for each other's syncs.
  void add(const std::vector<Output>& files);

  // Writes the files. A new folder then appears at once. In an existing folder, the files that
  // `is_entry` picks are deleted first, then those that `is_data` picks, and the file that was
  // added last appears last. So a reader, which starts from an entry file, never meets a mixture.
  // Other files stay, but a folder with the name of a new one is replaced.
  void publish(const Picker& is_entry, const Picker& is_data);

 private:
  const Conversion& conversion_;
  bool exists_ = false;
  std::vector<Output> files_;
};

}  // namespace shardkeep
