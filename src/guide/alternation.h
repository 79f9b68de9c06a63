// Views between equal sections that lie end to end, and the same sections taking turns by index.
#pragma once

#include "tensor/catalog.h"

namespace shardkeep {

// Along `dim`, "aaabbb" becomes "ababab" for two sections. The pieces are made on demand, because
// there is one for each index, and a model has thousands of such tensors.
Item alternated(const Item& item, size_t dim, int64_t sections);

// The reverse: "ababab" becomes "aaabbb". Each section is read with a wider stride.
Item separated(const Item& item, size_t dim, int64_t sections);

}  // namespace shardkeep
