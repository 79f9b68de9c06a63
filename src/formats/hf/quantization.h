// Keeps a config's `quantization_config` true to the weights.
#pragma once

#include "catalog/checkpoint.h"

namespace shardkeep::hf {

// Returns the `quantization_config` in the text of a config, as JSON. Empty if it has none.
std::string quantization_in(const std::string& config);

// Returns the text of a config, without that key if it is for weights that are floats in `source`.
std::string without_stale_quantization(std::string config, const Checkpoint& source);

}  // namespace shardkeep::hf
