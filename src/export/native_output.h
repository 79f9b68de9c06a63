// Writes any checkpoint in the native format.
#pragma once

#include "export/conversion.h"

namespace shardkeep::native {

// Shared tensors are written whole, as rank 0's. What ranks saved for themselves stays theirs, and
// so do copies that differ, unless one is chosen.
void write(const Conversion& conversion);

}  // namespace shardkeep::native
