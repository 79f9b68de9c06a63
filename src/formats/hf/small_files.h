// The files that go with a model's weights and config: its tokenizer, its code, and the like.
#pragma once

#include "store/store.h"

namespace shardkeep::hf {

// Names and contents.
using SmallFiles = std::vector<std::pair<std::string, std::string>>;

// Reads those that a folder has. An empty path has none.
SmallFiles small_files_in(Store& store, const std::string& folder);

// Adds those of `more` that `files` lacks. The files of two tokenizers are never mixed.
void add_missing(SmallFiles& files, SmallFiles more);

}  // namespace shardkeep::hf
