// Recognizes a checkpoint of torchtitan, whose format is an ordinary one, by its names.
#pragma once

#include "open/apply_guide.h"

namespace shardkeep {

// If transformers' names are wanted and there is no other guide, adds the built-in one from
// torchtitan for the config's model_type. The left sides of its renames must match most parameters.
GuideOptions with_torchtitan_guide(Store& store, Checkpoint& checkpoint, GuideOptions options);

}  // namespace shardkeep
