// Decides what goes into a Hugging Face folder: the weights under their names in files, and the
// small files beside them.
#pragma once

#include "formats/hf/config.h"
#include "formats/hf/record.h"

namespace shardkeep::hf {

// A model's weights or an adapter's, and what goes with them.
struct WeightSet {
  std::string folder;  // Within the output; empty for the output itself.
  const Naming* naming = kNamings.data();
  bool has_shards = true;      // Its reader takes several files.
  std::vector<Entry> weights;  // Their names begin with kModel.
  // The names that are left for transformers to tie again, each with the name that is written.
  std::vector<std::pair<std::string, std::string>> ties;
  SmallFiles files;
};

// The tensors under kModel. Fails if the format cannot hold what is there.
std::vector<Entry> weights_in(const Conversion& conversion);

// These check the result, and log what the user should know. `deriver` is for the source's files.
WeightSet export_model(const Conversion& conversion, std::vector<Entry> weights,
                       std::optional<Record> record, Deriver& deriver);
// Returns nothing unless the source is an adapter, or a model with adapters.
std::vector<WeightSet> export_adapters(const Conversion& conversion,
                                       const std::vector<Entry>& weights,
                                       const std::optional<Record>& record, Deriver& deriver);

}  // namespace shardkeep::hf
