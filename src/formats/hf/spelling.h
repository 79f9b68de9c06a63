// The keys of a config that PaddleNLP and transformers spell differently.
#pragma once

#include "formats/hf/config.h"

namespace shardkeep::hf {

// Adds the older keys that PaddleNLP reads. Returns a warning about any that it cannot.
std::string spell_for_paddle(Config& config);

// Likewise for the keys that only PaddleNLP has.
std::string spell_for_transformers(Config& config);

}  // namespace shardkeep::hf
