// Suggests the rules that a checkpoint lacks, for a person to check.
#pragma once

#include "catalog/checkpoint.h"

namespace shardkeep {

// The guide in force, and then a line for each tensor that it leaves without a rule.
std::string suggest_guide(const Checkpoint& checkpoint);

}  // namespace shardkeep
