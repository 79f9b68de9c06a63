// A catalog as Paddle would have stored it, for both writers.
#pragma once

#include "export/atomic_output.h"
#include "formats/tree/node.h"

namespace shardkeep::paddle {

struct Outline {
  struct Tensor {
    std::string parameter;
    std::string accumulator;  // Of a slot: "moment1_0".
    Item item;
    DType dtype;

    int64_t bytes() const { return volume(item.spec->shape) * size_of(dtype); }
  };
  using Group = std::vector<Tensor>;

  Group weights;
  Group masters;  // With an optimizer, if any weight has 16 bits: then of all that it trains.
  Group slots;
  // The source's, and those of what had to be computed. The files that are made refer to it.
  std::shared_ptr<Sources> sources;
  std::vector<Output> companions;  // The config and the trainer's own files.
};

Outline outline_of(const Conversion& conversion);

// Writes `files`, the last of which completes the checkpoint, in place of any that `is_old` picks.
void publish(const Conversion& conversion, FolderOutput& draft, const Outline& outline,
             const std::vector<Output>& files, const FolderOutput::Picker& is_old);

}  // namespace shardkeep::paddle
