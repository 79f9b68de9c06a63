// Translates the keys of a config that PaddleNLP and the versions of transformers spell
// differently.
#pragma once

#include "export/conversion.h"
#include "formats/hf/config.h"

namespace shardkeep::hf {

// Adds the older keys that PaddleNLP reads. Fails on any setting that it would ignore, unless the
// conversion allows that.
void spell_for_paddle(Config& config, const Conversion& conversion);

// Likewise for the keys that only PaddleNLP has.
void spell_for_transformers(Config& config, const Conversion& conversion);

// Adds the keys for RoPE that transformers 4 reads, and for which it would silently take defaults.
void add_older_rope_keys(Config& config);
// Whether that is not enough, as each kind of layer has its own RoPE, under keys of the model's.
bool lacks_older_rope_keys(const Config& config);

}  // namespace shardkeep::hf
