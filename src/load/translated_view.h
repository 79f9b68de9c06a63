// A checkpoint under the names of a rank's models, as their adapters have translated it.
#pragma once

#include "catalog/checkpoint.h"

namespace shardkeep {

// What a model makes of the stored tensors whose names begin with `prefix`.
struct Translation {
  std::string prefix;
  std::string views;                 // See guide/traced.h.
  std::vector<std::string> ignored;  // Names that the model leaves out on purpose.
};

class TranslatedView {
 public:
  TranslatedView(const Checkpoint& stored, std::span<const Translation> translations);

  const Checkpoint& checkpoint() const { return checkpoint_; }
  // From the `uses` of a Match with this view, those of the stored names, on which ranks compare.
  std::string stored_uses(const std::string& uses) const;

 private:
  Checkpoint checkpoint_;
  size_t stored_count_;
  std::vector<std::vector<size_t>> origins_;  // For each entry, the stored ones that it is made of.
};

}  // namespace shardkeep
