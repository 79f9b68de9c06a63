// The files in which a catalog's pieces lie.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/numbers.h"
#include "engine/crc_ranges.h"
#include "store/store.h"

namespace shardkeep {

// Data has one checksum per block of this size, counted from the start of the file.
constexpr int64_t kBlockSize = 64 * kKiB;

struct Sources;

struct Source {
  using Computation = std::function<std::unique_ptr<ReadFile>(const Sources& sources)>;
  std::string path;
  std::string role;  // For messages: "the data of rank 3".
  int64_t size = 0;
  // The checksums of its blocks, read on first use. Unset for a format that has none. In a file
  // that has them, no element lies across two blocks.
  std::function<std::span<const uint64_t>()> checksums;
  std::shared_ptr<CrcRanges> crc_ranges;  // Unset for a format that has none.

  Computation computation;  // Set if its bytes are computed from others of `sources`.
  std::optional<int> rank;  // The rank that wrote it, where the format tells.

  // A source that is no file is computed, or is in memory and holds what its reader had to decode.
  bool is_file() const { return !path.empty(); }
};

class CrcVerifier;

struct Sources {
  std::shared_ptr<Files> store;
  std::vector<Source> files;
  std::shared_ptr<CrcVerifier> verifier;  // If set, it gets all bytes read from a CRC range.

  // Whether the first file is, and so, as a rule, all are.
  bool is_remote() const;
};

std::unique_ptr<ReadFile> file_in_memory(std::shared_ptr<const std::string> bytes);

// Opens a file that a checkpoint consists of. A missing file, or one of another size, is damage.
std::unique_ptr<ReadFile> open_source(Files& store, const Source& source);

}  // namespace shardkeep
