// Opens a native checkpoint.
#pragma once

#include "catalog/checkpoint.h"
#include "native/manifest.h"

namespace shardkeep::native {

// `path` is a run's folder (for its newest committed step), a step's folder, or one of its files.
std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status);

// Opens a step's folder, which is pinned for as long as the result lives. All but the manifest is
// read through `files`, if that is given.
Checkpoint open_step(const std::shared_ptr<Store>& store, const std::string& folder,
                     const std::shared_ptr<Files>& files = nullptr);

// Reads the index, and nothing else until it is asked for.
Checkpoint open_with(const std::shared_ptr<Files>& store, const std::string& folder,
                     Manifest manifest);

}  // namespace shardkeep::native
