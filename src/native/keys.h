// The top-level keys of a native checkpoint.
#pragma once

#include "native/manifest.h"
#include "plan/index.h"
#include "store/store.h"

namespace shardkeep::native {

Keys keys_of(const Index& index);

// Returns the keys of the checkpoint in `folder`. Reads its index, unless the manifest lists them.
Keys read_keys(Store& store, const std::string& folder, const Manifest& manifest);

}  // namespace shardkeep::native
