// Writes a bulk file with several writes in flight. The caller finishes it.
#pragma once

#include "engine/image.h"
#include "engine/io_options.h"

namespace shardkeep {

// `data` must be aligned to kIoAlignment, and readable up to the next multiple of it.
void write_from_memory(WriteFile& file, const std::byte* data, int64_t size, const IoOptions& io);

// Writes through buffers that keep within `io.max_memory`. Returns the checksums of the blocks.
std::vector<uint64_t> write_from_fill(WriteFile& file, const Fill& fill, int64_t size,
                                      const IoOptions& io);

}  // namespace shardkeep
