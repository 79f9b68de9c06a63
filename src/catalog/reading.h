// Reads a part of one tensor of an open checkpoint, as `sk.open` does.
#pragma once

#include "catalog/checkpoint.h"
#include "engine/io_options.h"

namespace shardkeep {

// As `read_box`, and where a file has CRCs, it checks those that take little more reading.
void read_part(const Checkpoint& checkpoint, std::string_view name, const Item& item,
               const Box& box, DType dtype, std::byte* to, const IoOptions& io);

}  // namespace shardkeep
