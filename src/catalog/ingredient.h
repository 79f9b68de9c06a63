// Lets one checkpoint be made of the tensors of two.
#pragma once

#include "catalog/checkpoint.h"

namespace shardkeep {

// Adds the files of `other` to the sources of `checkpoint`, and returns the entries of `other` as
// they are read from there. The catalog and the notes of `checkpoint` stay as they are. Call it
// before making a Deriver for those sources.
//
// `other` joins the ingredients, so it stays pinned, a conversion does not write over it, and none
// is resumed after it has changed.
std::vector<Entry> add_ingredient(Checkpoint& checkpoint, const Checkpoint& other);

}  // namespace shardkeep
