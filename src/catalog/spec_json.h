// A spec as the members of a JSON object. For source files only, as it includes the JSON library.
#pragma once

#include "base/json.h"
#include "catalog/limits.h"
#include "tensor/spec.h"

namespace shardkeep {

Json dims_to_json(const Dims& dims);
Dims dims_from_json(const Json& json);

Json spec_to_json(const Spec& spec);
Spec spec_from_json(const Json& json);

}  // namespace shardkeep
