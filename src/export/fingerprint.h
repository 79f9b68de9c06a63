// Tells whether two conversions write the same bytes.
#pragma once

#include "engine/output.h"
#include "export/conversion.h"

namespace shardkeep {

// A digest of the version, the options, the source as it was opened, and the layout of the output.
// It is equal on machines that have the source under different paths.
uint64_t fingerprint_of(const Conversion& conversion, std::span<const Output> outputs);

// Returns a number that changes when the source's bytes do; nothing if storage cannot tell.
std::optional<uint64_t> stamp_of(const Conversion& conversion);

}  // namespace shardkeep
