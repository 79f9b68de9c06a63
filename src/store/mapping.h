// Ranges of files, mapped for reading. A file that is cut short under one raises no SIGBUS.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace shardkeep {

// Maps a range of an open file and reads it in. Null if that cannot be done safely. Pages that the
// file loses later read as zeros, so what was read counts only if `is_intact` holds afterwards.
//
// While a mapping lives, the process has a handler for SIGBUS, which passes every other signal on
// to the program's own. That is put back when the last mapping goes.
std::shared_ptr<const std::byte> map_for_reading(int fd, int64_t offset, int64_t size);

// Returns false if the file under `view` has been cut, rewritten or unreadable since it was mapped.
// The file must still be open. True for memory that `map_for_reading` did not give.
bool is_intact(const std::shared_ptr<const std::byte>& view);

}  // namespace shardkeep
