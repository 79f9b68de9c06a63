// A rank's live state: names, and the memory behind each.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardkeep/error.h"

namespace shardkeep::v1 {

// Later releases may add types at the end.
enum class DType : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
  kFloat8E4M3,  // PyTorch's float8_e4m3fn.
  kFloat8E4M3Fnuz,
  kFloat8E5M2,
  kFloat8E5M2Fnuz,
  kFloat8E8M0,  // PyTorch's float8_e8m0fnu.
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  // Floats of less than a byte, packed along the last dimension, whose size counts bytes.
  kFloat4E2M1Packed,  // PyTorch's float4_e2m1fn_x2.
  kFloat6E2M3Packed,
  kFloat6E3M2Packed,
};

// The bytes of one element.
SHARDKEEP_EXPORT int64_t size_of(DType dtype);

// A shape or an offset, in elements: one number for each dimension, and none for a scalar.
using Dims = std::vector<int64_t>;

// The elements from `offset` up to, but without, `offset + shape`.
struct Box {
  Dims offset;
  Dims shape;
};

enum class Scope : uint8_t {
  kShared,   // One for the job. The ranks that name it must have equal copies, and one is stored.
  kPerRank,  // Each rank's own. A job of another size cannot load it.
};

// Says where things are, and owns none of them: a save reads through its pointers, and a load
// writes through them. So one State serves every step, and its pointers must be valid during each
// call that is given it. Tensors are dense, row-major and in host memory.
//
// A name is UTF-8, in parts that are joined by "/", as "model/fc.weight". No part is empty or
// starts with "@". Two names for the same memory, dtype and shape are stored once.
//
// Adding checks nothing. A mistake fails the save or load, where all ranks learn of it.
//
// A State may be shared among threads while none adds to it. One that has been moved from can only
// be assigned to or destroyed.
class SHARDKEEP_EXPORT State {
 public:
  State();
  ~State();
  State(State&& other) noexcept;
  State& operator=(State&& other) noexcept;

  // A tensor that this rank holds whole.
  void add_tensor(std::string name, DType dtype, const Dims& shape, void* data,
                  Scope scope = Scope::kShared);

  // The part `box`, which may be empty, of a tensor of `shape`. For a save, the ranks' boxes must
  // cover the tensor, and any two must be the same or have nothing in common. A load takes any box.
  void add_shard(std::string name, DType dtype, const Dims& shape, const Box& box, void* data);

  // A JSON text, which a load replaces. Ranks compare values by their text. An object key that
  // starts with "$" is a tag of the format, for a type that JSON lacks.
  void add_value(std::string name, std::string* json, Scope scope = Scope::kShared);

 private:
  friend class Described;
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardkeep::v1
