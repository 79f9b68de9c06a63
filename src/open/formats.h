// The table of formats, and the way from a path that a person gives to an open checkpoint.
#pragma once

#include <array>

#include "export/conversion.h"
#include "open/apply_guide.h"

namespace shardkeep {

// All that the rest of Shardkeep knows of a format. Only the first two members are required.
struct Format {
  std::string_view name;  // For --to. Its reader gives this as Checkpoint::format.
  // Returns nothing if `path` is not of this format. Fails if it is, but cannot be read.
  std::optional<Checkpoint> (*open)(const std::shared_ptr<Store>& store, const std::string& path,
                                    const FileStatus& status);
  // Null if the format is only read. The output appears completely or not at all.
  void (*write)(const Conversion& conversion) = nullptr;
  // For a dry run, if the writer does more than copy: returns the entries that it would write.
  std::vector<Entry> (*plan)(const Conversion& conversion) = nullptr;
  // Without --to, a destination with one of these endings gets this format.
  std::array<std::string_view, 2> suffixes;

  enum Contents : uint8_t {
    kAll,
    kWeights,         // Only the model's weights, in the dtype of training.
    kMixedPrecision,  // Those, and their masters and optimizer state in at least 32 bits.
  };
  Contents contents = kAll;
  // Whose names for parameters the format's files have.
  GuideOptions::TargetNaming target_naming = GuideOptions::kOtherNames;
  bool has_shards = false;     // --max-shard-size applies.
  bool has_ranks = false;      // --tp, --pp and --ep apply, and reading it may take a guide.
  bool nests = false;          // It replaces a folder inside the destination.
  bool keeps_copies = false;   // It can hold each rank's copy of a replicated tensor.
  bool keeps_padding = false;  // Its readers know of padding, so that can still be dropped later.
};

std::span<const Format> formats();
// Fails if there is none of that name.
const Format& format_named(std::string_view name);

// `path` is a run's folder (for its newest step), a step's folder, or a file in it.
Checkpoint open_checkpoint(const std::shared_ptr<Store>& store, const std::string& path,
                           const GuideOptions& guide_options = {});

}  // namespace shardkeep
