// The kind, dtype and shape that a name stands for, without the place of its content.
#pragma once

#include <optional>
#include <string>

#include "tensor/dims.h"
#include "tensor/dtype.h"

namespace shardkeep {

enum class Kind : uint8_t {
  kTensor,
  kValue,      // A JSON text.
  kContainer,  // No content: says that the names below this one form a list, a tuple or the like.
};

// What it means if ranks have different data for an entry, or how such data was stored.
enum class Scope : uint8_t {
  kShared,  // One for the whole job. If its copies come to differ, it is stored as kCopies.
  // May differ. Another layout gets a copy only if all agree, or by choice.
  kCopies,
  // As kCopies, for bytes that only their owner can read. No guide applies.
  kOpaque,
  kBuffer,   // May differ, and the lowest rank's serves a job of another size.
  kPerRank,  // Each rank's own. A job of another size cannot load it.
};

struct Spec {
  Kind kind = Kind::kTensor;
  Scope scope = Scope::kShared;
  DType dtype = DType::kUInt8;  // Of a tensor.
  Dims shape;                   // Of the whole tensor, not of a shard.
  // What an adapter should make of it when the program offers nothing to fill: "numpy", "torch",
  // "list" and so on. The core stores it and gives it no meaning.
  std::string type;
  // Set for master weights: the dtype in which the model computed.
  std::optional<DType> training_dtype;
  // A conversion's --dtype does not apply to it, as to the scales of a quantized model. Not stored.
  bool keeps_dtype = false;

  int64_t bytes() const { return kind == Kind::kTensor ? volume(shape) * size_of(dtype) : 0; }
  friend bool operator==(const Spec&, const Spec&) = default;
};

// "a tensor of float32 [3, 4]", "a plain value".
std::string to_string(const Spec& spec);

// Whether the two agree in kind, dtype and shape.
inline bool same_kind_dtype_shape(const Spec& a, const Spec& b) {
  return a.kind == b.kind && a.dtype == b.dtype && a.shape == b.shape;
}

}  // namespace shardkeep
