// Finds out what a record would say of an adapter, from its base model and from the optimizer.
#pragma once

#include "formats/hf/adapters.h"

namespace shardkeep::hf {

// `model` is what `weights`, a whole state_dict, was split into. Adds resized embeddings to its
// adapter, and returns the names of the weights outside the adapter that are not the base's.
std::vector<std::string> complete_unrecorded(const Conversion& conversion,
                                             const std::vector<Entry>& weights,
                                             AdaptedModel& model);

}  // namespace shardkeep::hf
