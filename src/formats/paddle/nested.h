// Finds the models and optimizers in whatever nested state a program has saved.
#pragma once

#include "formats/paddle/record.h"

namespace shardkeep::paddle {

// Adds all of it, and what the trainer has recorded beside it, under their names in a catalog.
void add_nested(CheckpointBuilder& builder, tree::Node root, Record record);

}  // namespace shardkeep::paddle
