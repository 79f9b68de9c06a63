// Finds the model that an adapter's config names as its base.
#pragma once

#include "export/conversion.h"

namespace shardkeep::hf {

// The path or the hub's name; empty if the config gives none.
std::string base_named_in(const std::string& adapter_config);

// The base's folder, which may be in the hub's cache; empty if this machine has none. A name in a
// file never leads to a request over the network.
std::string folder_of_base(Store& store, const std::string& adapter_config, const IoOptions& io);

}  // namespace shardkeep::hf
