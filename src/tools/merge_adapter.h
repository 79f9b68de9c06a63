// Makes the model that an adapter and its base stand for.
#pragma once

#include "engine/io_options.h"
#include "open/apply_guide.h"

namespace shardkeep {

struct MergeOptions {
  std::string base;            // Empty for the source's own, or else the one that its config names.
  std::string config;          // The merged model's config.json, if that is not the base's.
  std::string adapter_config;  // The adapter's, if that is not the source's own.
  std::optional<DType> dtype;  // The one in which the weights will be written, if it is chosen.
  IoOptions io;
};

// `source` is open under its own names. The result has only the weights, under the names of
// transformers, and no guide yet. It passes for its base, which gives the config. If that is
// another checkpoint, `source` is its ingredient. The weights are computed when they are read.
Checkpoint merge_adapter(const std::shared_ptr<Store>& store, const Checkpoint& source,
                         const MergeOptions& options);

}  // namespace shardkeep
