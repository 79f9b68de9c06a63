// A checkpoint as one model-parallel rank sees it, for a load into that rank's own tensors.
#pragma once

#include "load/load.h"

namespace shardkeep {

class LocalView {
 public:
  // By the guide in `options`, or else the checkpoint's.
  LocalView(const Checkpoint& whole, const LoadOptions& options);

  const Checkpoint& checkpoint() const { return checkpoint_; }
  // From the `uses` of a Match with this view, those of the whole, on which ranks can compare.
  std::string whole_uses(const Catalog& whole, const std::vector<std::string>& keys,
                         const std::string& uses) const;

 private:
  Checkpoint checkpoint_;
  std::vector<size_t> origins_;
  std::vector<size_t> aliases_;  // Second names of ties, which no rank has to ask for.
};

}  // namespace shardkeep
