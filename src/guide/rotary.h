// The two orders in which models keep the elements that a rotary embedding turns together.
#pragma once

#include "tensor/catalog.h"

namespace shardkeep {

// Within a head of size d, pair i is the elements 2i and 2i+1, or else i and i+d/2.
enum class PairOrder : uint8_t { kAdjacent, kHalves };

// Reorders each head along `dim` into `order`, from the other order. Fails unless that dimension
// consists of heads of an even size.
Item with_pair_order(const Item& item, size_t dim, int64_t head_size, PairOrder order);

}  // namespace shardkeep
