// Temporary files and folders, which are deleted when the work that needs them ends.
#pragma once

#include "store/store.h"

namespace shardkeep {

// How the names of all hidden folders for such files start.
constexpr std::string_view kScratchPrefix = ".shardkeep-";

// Returns 16 random hexadecimal digits.
std::string random_word();

// Writes a small file with a checksum, so that a reader gets all of it or nothing without a rename
// or a sync. Fails if `path` exists.
void write_note(Store& store, const std::string& path, std::string_view text);
// Returns nothing for a note that is absent, incomplete or too large. Fails if storage is silent.
std::optional<std::string> read_note(Store& store, const std::string& path,
                                     int64_t most = int64_t{64} << 20U);

// Removes a file, or a folder with all that is in it. It follows no link.
void remove_tree(Store& store, const std::string& path);

}  // namespace shardkeep
