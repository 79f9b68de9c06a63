// Arranges a catalog as Paddle would have stored it, for both writers.
#pragma once

#include "export/atomic_output.h"
#include "formats/paddle/static_names.h"
#include "formats/tree/node.h"

namespace shardkeep::paddle {

struct Outline {
  struct Tensor {
    std::string parameter;
    std::string accumulator;  // For optimizer state: "moment1_0".
    Item item;
    DType dtype;

    int64_t bytes() const { return volume(item.spec->shape) * size_of(dtype); }
  };
  using Group = std::vector<Tensor>;

  Group weights;
  // If there is an optimizer and any weight has 16 bits, the masters of all that it trains.
  Group masters;
  Group opt_states;
  std::optional<StaticNames> static_names;
  // The source's files, and the tensors that had to be computed. The outputs refer to it.
  std::shared_ptr<Sources> sources;
  std::vector<Output> companions;  // The config and the trainer's own files.
};

Outline outline_of(const Conversion& conversion);

// Writes `files`, the last of which completes the checkpoint, in place of any that `is_old` picks.
void publish(FolderOutput& folder_output, const Outline& outline, const std::vector<Output>& files,
             const FolderOutput::Picker& is_old);

}  // namespace shardkeep::paddle
