// Replaces weights in block FP8 or MXFP4 by their values, which are computed when they are read.
#pragma once

#include "catalog/checkpoint.h"

namespace shardkeep {

// Each quantized weight becomes a tensor of `dtype`, by way of float32. Its scales are dropped, and
// `is_dequantized` is set. If there is none, or if any cannot be dequantized, nothing changes.
Checkpoint dequantized(Checkpoint checkpoint, DType dtype = DType::kFloat32);

// Applies `change`, which may move, rename and leave out tensors. If that would part a weight from
// its scales, it is applied to the dequantized checkpoint. Failing that, the result has a gap.
void change_with_scales(Checkpoint& checkpoint, const std::function<void(Checkpoint&)>& change);

}  // namespace shardkeep
