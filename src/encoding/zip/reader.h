// Locates the members of a zip or zip64 archive, which may lie anywhere in a file.
#pragma once

#include <string>
#include <vector>

#include "store/store.h"

namespace shardkeep::zip {

struct Member {
  std::string name;
  int64_t offset = 0;  // Of its data, in the file.
  int64_t size = 0;    // As stored, so compressed if it is.
  uint32_t crc = 0;
  bool is_stored = true;  // Neither compressed nor encrypted.
};

// Lists the archive from `begin` to `end`, in its directory's order. Errors do not name the file.
std::vector<Member> read_members(const ReadFile& file, int64_t begin, int64_t end);

}  // namespace shardkeep::zip
