// The checks of the storage that a run is to lie on. They use a folder of their own, and remove it.
#pragma once

#include "doctor/finding.h"
#include "engine/io_options.h"
#include "store/store.h"

namespace shardkeep::doctor {

// `path` if it exists or is a URL, and otherwise the nearest folder above it.
std::string nearest_folder(Store& store, const std::string& path);

void check_storage(Store& store, const std::string& path, const IoOptions& io, const Note& note);

}  // namespace shardkeep::doctor
