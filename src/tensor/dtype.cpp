#include "tensor/dtype.h"

#include <algorithm>
#include <array>
#include <cctype>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {
namespace {

constexpr std::array<DTypeInfo, 23> kTypes = {{
    {DType::kBool, "bool", "BOOL", 1, 0, 0},
    {DType::kUInt8, "uint8", "U8", 1, 0, 0},
    {DType::kInt8, "int8", "I8", 1, 0, 0},
    {DType::kUInt16, "uint16", "U16", 2, 0, 0},
    {DType::kInt16, "int16", "I16", 2, 0, 0},
    {DType::kUInt32, "uint32", "U32", 4, 0, 0},
    {DType::kInt32, "int32", "I32", 4, 0, 0},
    {DType::kUInt64, "uint64", "U64", 8, 0, 0},
    {DType::kInt64, "int64", "I64", 8, 0, 0},
    {DType::kFloat8E4M3, "float8_e4m3fn", "F8_E4M3", 1, 4, 3},
    {DType::kFloat8E4M3Fnuz, "float8_e4m3fnuz", "F8_E4M3FNUZ", 1, 4, 3},
    {DType::kFloat8E5M2, "float8_e5m2", "F8_E5M2", 1, 5, 2},
    {DType::kFloat8E5M2Fnuz, "float8_e5m2fnuz", "F8_E5M2FNUZ", 1, 5, 2},
    {DType::kFloat8E8M0, "float8_e8m0fnu", "F8_E8M0", 1, 8, 0},
    {DType::kFloat16, "float16", "F16", 2, 5, 10},
    {DType::kBFloat16, "bfloat16", "BF16", 2, 8, 7},
    {DType::kFloat32, "float32", "F32", 4, 8, 23},
    {DType::kFloat64, "float64", "F64", 8, 11, 52},
    {DType::kComplex64, "complex64", "C64", 8, 0, 0},
    {DType::kComplex128, "complex128", "", 16, 0, 0},
    {DType::kFloat4E2M1Packed, "float4_e2m1fn_x2", "F4", 1, 0, 0, 4},
    {DType::kFloat6E2M3Packed, "float6_e2m3fn_packed", "F6_E2M3", 1, 0, 0, 6},
    {DType::kFloat6E3M2Packed, "float6_e3m2fn_packed", "F6_E3M2", 1, 0, 0, 6},
}};

constexpr std::array<std::pair<std::string_view, DType>, 6> kShortForms = {{
    {"fp16", DType::kFloat16},
    {"half", DType::kFloat16},
    {"fp32", DType::kFloat32},
    {"float", DType::kFloat32},
    {"fp64", DType::kFloat64},
    {"double", DType::kFloat64},
}};

bool same_letters(std::string_view a, std::string_view b) {
  return !a.empty() && std::ranges::equal(a, b, [](unsigned char x, unsigned char y) {
    return std::tolower(x) == std::tolower(y);
  });
}

}  // namespace

std::span<const DTypeInfo> all_dtypes() { return kTypes; }

const DTypeInfo& info(DType dtype) { return kTypes.at(static_cast<size_t>(dtype)); }

bool narrows(DType from, DType to) {
  const DTypeInfo& a = info(from);
  const DTypeInfo& b = info(to);
  // No two types of one size hold the same values.
  return from != to && (b.size <= a.size || b.exponent_bits < a.exponent_bits ||
                        b.mantissa_bits < a.mantissa_bits);
}

std::optional<DType> find_dtype(std::string_view name) {
  if (name.starts_with("torch.")) name.remove_prefix(6);
  for (const DTypeInfo& type : kTypes) {
    if (same_letters(name, type.name) || same_letters(name, type.safetensors)) return type.dtype;
  }
  for (const auto& [form, dtype] : kShortForms) {
    if (same_letters(name, form)) return dtype;
  }
  return std::nullopt;
}

DType parse_dtype(std::string_view name) {
  if (const auto dtype = find_dtype(name)) return *dtype;
  std::string known;
  for (const DTypeInfo& type : kTypes)
    known += (known.empty() ? "" : ", ") + std::string(type.name);
  fail(Fault::kInvalid, "the dtype {} is not supported; these are: {}", quote(name), known);
}

}  // namespace shardkeep
