// A quantized checkpoint as a rank sees it whose state is of floats.
#pragma once

#include "catalog/quantization.h"
#include "tensor/state.h"

namespace shardkeep {

class FloatView {
 public:
  // Returns nothing if there is nothing to dequantize, or if `state` takes codes or scales. The
  // state's names need not be the stored ones. `stored` must outlive the result.
  static std::optional<FloatView> for_state(const Checkpoint& stored, const State& state);

  const Checkpoint& checkpoint() const { return checkpoint_; }
  // From the `uses` of a Match with this view, those of `stored`, on which ranks can compare.
  std::string stored_uses(const std::string& uses) const;

 private:
  Checkpoint checkpoint_;
  std::vector<size_t> places_;  // For each stored entry, the entry that it has gone into.
};

}  // namespace shardkeep
