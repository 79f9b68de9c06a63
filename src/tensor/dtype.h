// Element types.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace shardkeep {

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
  kFloat8E4M3,
  kFloat8E4M3Fnuz,
  kFloat8E5M2,
  kFloat8E5M2Fnuz,
  kFloat8E8M0,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  // Floats of less than a byte, packed along the last dimension. An element is one byte of them, so
  // they are moved as bytes, and never cast.
  kFloat4E2M1Packed,
  kFloat6E2M3Packed,
  kFloat6E3M2Packed,
};

struct DTypeInfo {
  DType dtype;
  std::string_view name;         // As numpy, ml_dtypes and PyTorch spell it.
  std::string_view safetensors;  // Empty for complex128, which safetensors lacks.
  int size;
  int exponent_bits;  // Zero unless it is a real floating-point type.
  int mantissa_bits;
  int packed_bits = 0;  // The bits of one number, if that is less than a byte.
};

std::span<const DTypeInfo> all_dtypes();
const DTypeInfo& info(DType dtype);

inline std::string_view name_of(DType dtype) { return info(dtype).name; }
inline int64_t size_of(DType dtype) { return info(dtype).size; }
inline bool is_float(DType dtype) { return info(dtype).exponent_bits > 0; }

inline bool is_half(DType dtype) { return is_float(dtype) && size_of(dtype) == 2; }
inline bool is_packed(DType dtype) { return info(dtype).packed_bits > 0; }
inline bool is_complex(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}
// The dtype of a complex number's two parts. Any other dtype is its own.
inline DType real_dtype_of(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
}

// Whether a cast between two floating-point types can change a value.
bool narrows(DType from, DType to);

// By name, by safetensors' name, or by a usual short form such as "bf16". Case does not matter.
std::optional<DType> find_dtype(std::string_view name);

// The same, but an unknown name is an error that lists the known ones.
DType parse_dtype(std::string_view name);

}  // namespace shardkeep
