// What one rank writes: the images of its data files, and which values.
#pragma once

#include "engine/image.h"
#include "native/offsets.h"

namespace shardkeep::native {

struct RankLayout {
  struct File {
    int number = 0;
    Image image;  // A box's id is the position of its name in the index.
  };
  std::vector<File> files;       // By number. None is empty.
  std::vector<uint32_t> values;  // Positions in the index.
};

RankLayout layout_of(const Index& index, const Offsets& offsets, int rank);

// Appends a value's line of the meta file: its name as a JSON string, a tab, and its JSON text.
void append_value(std::string& lines, std::string_view name, std::string_view json);

}  // namespace shardkeep::native
