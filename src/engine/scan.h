// Passes over stored tensors in bounded memory, however each is cut.
#pragma once

#include "engine/io_options.h"
#include "engine/source.h"
#include "tensor/catalog.h"

namespace shardkeep {

struct Stored {
  const Sources* sources;
  const Item* item;
};

// A region of one tensor, or of several of one shape, to be read as `dtype`.
struct Scanned {
  std::string_view name;
  std::vector<Stored> sides;
  Region region;
  DType dtype;
};

// Gets a part of the region of `tensors[index]`, dense, for each side. Called on any thread.
using RangeVisitor =
    std::function<void(size_t index, const Region& part, std::span<const std::byte* const> data)>;

// All tensors must have the same number of sides, and the same sources on each side.
void scan(std::span<const Scanned> tensors, const IoOptions& io, const RangeVisitor& visit);

}  // namespace shardkeep
