// Finds the quantized weights of a checkpoint, and the scales without which they mean nothing.
#pragma once

#include "catalog/checkpoint.h"

namespace shardkeep {

// Its pointers are into the checkpoint's catalog.
struct QuantizedWeight {
  const Entry* codes = nullptr;
  // What goes with the codes. If they can be dequantized, the first is what multiplies them.
  std::vector<const Entry*> scales;
  std::string name;  // The name that the weight has in a model of floats.

  enum Scheme : uint8_t {
    kOther,
    kBlocks,  // 8-bit floats, or pairs of 4-bit ones, with a scale for each block.
    kMxfp4,
  };
  Scheme scheme = kOther;
  Dims block;            // For kBlocks: how many numbers share a scale, in each dimension.
  std::string obstacle;  // Why it cannot be dequantized, as a clause. Empty if it can.
};

inline bool is_8_bit_float(const Spec& spec) {
  return spec.kind == Kind::kTensor && is_float(spec.dtype) && size_of(spec.dtype) == 1;
}

// Whether it is a tensor that is named as scales, zero points and the like are.
bool is_scale(const Entry& entry);
bool is_named_as_scale(std::string_view name);

// A quick look at the dtypes. If it is false, only a config can show that weights are quantized.
bool may_hold_codes(const Spec& spec);
bool may_be_quantized(const Catalog& catalog);

// Whether a `quantization_config` names a method that Shardkeep dequantizes.
bool is_known_method(const std::string& quantization);

// Goes by names, dtypes, shapes and `checkpoint.quantization`, and reads nothing.
std::vector<QuantizedWeight> quantized_weights(const Checkpoint& checkpoint);

// Whether there are any, and none has an obstacle. A model is dequantized as a whole or not at all.
bool can_dequantize(std::span<const QuantizedWeight> weights);

}  // namespace shardkeep
