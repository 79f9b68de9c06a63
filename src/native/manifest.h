// The manifest, whose appearance commits a checkpoint, and the receipts that it is made from.
#pragma once

#include <map>
#include <vector>

#include "native/names.h"

namespace shardkeep::native {

// The highest version that can be read. A checkpoint gets the lowest version that can hold it.
constexpr int kFormatVersion = 2;

struct DataRecord {
  int number = 0;
  int64_t size = 0;
  int64_t header_size = 0;
  uint64_t digest = 0;  // Of the checksums of its blocks.
  bool linked = false;  // It is a link to an earlier step's file, whose content was compared.
};

struct TextRecord {
  int64_t size = 0;
  uint64_t digest = 0;

  static TextRecord of(std::string_view text);
};

struct RankRecord {
  int rank = 0;
  std::vector<DataRecord> data;  // By number.
  TextRecord values;
  TextRecord index;  // Only rank 0 has one.
  std::string host;  // Set if the files are in a folder that only that machine sees.
  int version = 1;   // The format version that the index needs. The manifest has rank 0's.

  // Where the values start in the rank's meta file, after the checksums.
  int64_t values_offset() const;
};

// Finite numbers by name, which retention can go by.
using Metrics = std::map<std::string, double>;

// The top-level keys of a checkpoint, and whether each has a tensor under it.
using Keys = std::map<std::string, bool>;

// A receipt is a manifest with only some of the ranks.
struct Manifest {
  Attempt attempt;
  std::optional<int64_t> step;
  int world_size = 1;
  std::vector<RankRecord> ranks;  // By rank.
  Metrics metrics;
  bool rescued = false;    // It was saved to memory only, and persisted because of a crash.
  std::string guide;       // The text of a reshaping guide, if it has one.
  std::string non_finite;  // The name of a weight that has NaN or Inf, if any has.
  Keys keys;               // Only in node-local folders, most of which lack the index.

  bool is_node_local() const { return !ranks.empty() && !ranks[0].host.empty(); }
};

// How every manifest starts.
constexpr std::string_view kManifestStart = R"({"format":"shardkeep")";

std::string encode_manifest(const Manifest& manifest);
// Verifies its checksum. `path` is for messages.
Manifest decode_manifest(std::string_view text, const std::string& path);

}  // namespace shardkeep::native
