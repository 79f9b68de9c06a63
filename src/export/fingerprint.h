// Tells whether two conversions write the same bytes.
#pragma once

#include "engine/output.h"
#include "export/conversion.h"

namespace shardkeep {

// Of the program, the options, the source as it was opened, and the layout of the output. The same
// on machines that have the source under different paths.
uint64_t fingerprint_of(const Conversion& conversion, std::span<const Output> outputs);

// Changes when the source's bytes do. Nothing if its storage gives no means to tell.
std::optional<uint64_t> stamp_of(const Conversion& conversion);

}  // namespace shardkeep
