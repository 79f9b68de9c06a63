// The table of formats, and the way from a path that a person gives to an open checkpoint.
#pragma once

#include "export/conversion.h"
#include "open/apply_guide.h"

namespace shardkeep {

struct Format {
  std::string_view name;
  // Nothing if what is at `path` is not of this format. Fails if it is, but cannot be read.
  std::optional<Checkpoint> (*open)(const std::shared_ptr<Store>& store, const std::string& path,
                                    const FileStatus& status);
  // Null if it is only read. The output appears whole or not at all.
  void (*write)(const Conversion& conversion);
  enum Contents : uint8_t {
    kAll,
    kWeights,         // Only the model's, and those in the dtype of training.
    kMixedPrecision,  // Those, and in at least 32 bits their masters and slots.
  };
  Contents contents = kAll;
  GuideOptions::TargetNaming target_naming = GuideOptions::kOtherNames;
  bool has_shards = false;  // Whether --max-shard-size applies.
  bool nests = false;       // Whether it replaces a folder in the one that it is given.
  // For a dry run, if the writer does more than copy: tells where each name would go.
  std::vector<Entry> (*plan)(const Conversion& conversion) = nullptr;
};

std::span<const Format> formats();

// `path` is a run's folder (for its newest step), a step's folder, or a file in it.
Checkpoint open_checkpoint(const std::shared_ptr<Store>& store, const std::string& path,
                           const GuideOptions& guide_options = {});

}  // namespace shardkeep
