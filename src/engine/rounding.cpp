#include "engine/rounding.h"

#include <array>
#include <cmath>

#include "base/json.h"
#include "base/numbers.h"
#include "kernels/cast.h"

namespace shardkeep {
namespace {

constexpr double kUnexplained = std::numeric_limits<double>::infinity();

// Integers, in a range where the dtype has several others between two of them.
bool are_counts(double a, double b, DType dtype) {
  const double limit = std::ldexp(1.0, info(dtype).mantissa_bits - 1);
  return a == std::floor(a) && b == std::floor(b) && std::abs(a) < limit && size_of(dtype) >= 4;
}

// The difference, unless it is rounding of numbers of that size.
double excess_of(double a, double b, DType dtype, double tolerance) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  if (!std::isfinite(a) || !std::isfinite(b) || are_counts(a, b, dtype)) return kUnexplained;
  const double difference = std::abs(a - b);
  return difference <= tolerance * std::max(std::abs(a), std::abs(b)) ? 0 : difference;
}

void widen(std::span<const std::byte> bytes, DType dtype, double* to) {
  cast(reinterpret_cast<std::byte*>(to), DType::kFloat64, bytes.data(), dtype,
       std::ssize(bytes) / size_of(dtype));
}

bool trees_are_close(const Json& a, const Json& b) {
  if (a.is_number_float() && b.is_number_float()) {
    const double tolerance = rounding_of(DType::kFloat32);
    return excess_of(a.get<double>(), b.get<double>(), DType::kFloat64, tolerance) == 0;
  }
  if (a.type() != b.type() || a.size() != b.size()) return false;
  if (!a.is_structured()) return a == b;
  for (auto x = a.begin(), y = b.begin(); x != a.end(); ++x, ++y) {
    if ((a.is_object() && x.key() != y.key()) || !trees_are_close(*x, *y)) return false;
  }
  return true;
}

}  // namespace

double rounding_of(DType dtype) {
  const DTypeInfo& number = info(real_dtype_of(dtype));
  if (number.exponent_bits == 0 || number.size == 1) return 0;
  return std::ldexp(0.5, -static_cast<int>(ceil_div(int64_t{2} * number.mantissa_bits, 3)));
}

void Closeness::add(std::span<const std::byte> a, std::span<const std::byte> b) {
  const DType dtype = real_dtype_of(dtype_);
  if (tolerance_ == 0) {
    if (!std::ranges::equal(a, b)) excess_ = kUnexplained;
    return;
  }
  std::array<double, 1024> x{};
  std::array<double, 1024> y{};
  const auto item = static_cast<size_t>(size_of(dtype));
  for (size_t at = 0; at < a.size() && excess_ != kUnexplained; at += x.size() * item) {
    const size_t count = std::min(x.size(), (a.size() - at) / item);
    widen(a.subspan(at, count * item), dtype, x.data());
    widen(b.subspan(at, count * item), dtype, y.data());
    for (size_t i = 0; i < count; ++i) {
      if (std::isfinite(x[i])) squares_ += x[i] * x[i];
      if (x[i] != y[i]) excess_ = std::max(excess_, excess_of(x[i], y[i], dtype, tolerance_));
    }
    count_ += static_cast<int64_t>(count);
  }
}

bool Closeness::is_close() const {
  const double mean_square = count_ == 0 ? 0 : squares_ / static_cast<double>(count_);
  return excess_ <= tolerance_ * std::min(std::sqrt(mean_square), 1.0);
}

bool values_are_close(std::string_view a, std::string_view b) {
  return a == b || interpreting("a plain value",
                                [&] { return trees_are_close(parse_json(a), parse_json(b)); });
}

}  // namespace shardkeep
