// Files that only a piece of work needs, and that go when it ends.
#pragma once

#include "store/store.h"

namespace shardkeep {

// How the names of all hidden folders for such files start.
constexpr std::string_view kScratchPrefix = ".shardkeep-";

// Another at each call.
std::string random_word();

// A note has a checksum, so it needs neither a rename nor a sync to be read whole or not at all.
// Fails if `path` exists.
void write_note(Store& store, const std::string& path, std::string_view text);
// Nothing if it is not there, not whole, or larger than `most`. Fails if storage gives no answer.
std::optional<std::string> read_note(Store& store, const std::string& path,
                                     int64_t most = int64_t{64} << 20U);

// It follows no link.
void remove_tree(Store& store, const std::string& path);

}  // namespace shardkeep
