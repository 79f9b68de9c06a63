// Translates the keys of a config that PaddleNLP and transformers spell differently.
#pragma once

#include "export/conversion.h"
#include "formats/hf/config.h"

namespace shardkeep::hf {

// Adds the older keys that PaddleNLP reads. Fails on any setting that it would ignore, unless the
// conversion allows that.
void spell_for_paddle(Config& config, const Conversion& conversion);

// Likewise for the keys that only PaddleNLP has.
void spell_for_transformers(Config& config, const Conversion& conversion);

}  // namespace shardkeep::hf
