#include "engine/finite.h"

#include <cmath>

#include "base/mutex.h"

namespace shardkeep {
namespace {

// An element has `parts` numbers.
template <typename Number>
NonFinite survey_numbers(const std::byte* data, const Region& part, int64_t parts) {
  const std::span numbers(reinterpret_cast<const Number*>(data),
                          static_cast<size_t>(part.size() * parts));
  NonFinite found;
  int any = 0;  // This loop is vectorized.
  for (const Number number : numbers) any |= static_cast<int>(!std::isfinite(number));
  for (size_t i = 0; any != 0 && i < numbers.size(); ++i) {
    if (std::isfinite(numbers[i])) continue;
    ++(std::isnan(numbers[i]) ? found.nans : found.infinities);
    found.first = std::min(found.first, part.begin + (static_cast<int64_t>(i) / parts));
  }
  return found;
}

// Whether any number has the bits `pattern` under `mask`, and is not `spared`.
template <typename Bits>
bool any_matches(std::span<const std::byte> bytes, uint64_t mask, uint64_t pattern,
                 uint64_t spared = 0) {
  Bits any = 0;  // This loop is vectorized.
  for (const Bits bits :
       std::span(reinterpret_cast<const Bits*>(bytes.data()), bytes.size() / sizeof(Bits)))
    any |= static_cast<Bits>(static_cast<Bits>(bits & mask) == static_cast<Bits>(pattern)) &
           static_cast<Bits>(bits != static_cast<Bits>(spared));
  return any != 0;
}

}  // namespace

bool has_non_finite(DType dtype, std::span<const std::byte> bytes, bool spares_minus_infinity) {
  dtype = real_dtype_of(dtype);
  // These have no Inf, and a NaN of their own.
  if (dtype == DType::kFloat8E4M3) return any_matches<uint8_t>(bytes, 0x7f, 0x7f);
  if (dtype == DType::kFloat8E4M3Fnuz || dtype == DType::kFloat8E5M2Fnuz)
    return any_matches<uint8_t>(bytes, 0xff, 0x80);
  const DTypeInfo& type = info(dtype);
  const uint64_t exponent = ((uint64_t{1} << static_cast<unsigned>(type.exponent_bits)) - 1)
                            << static_cast<unsigned>(type.mantissa_bits);
  const uint64_t sign = uint64_t{1}
                        << static_cast<unsigned>(type.exponent_bits + type.mantissa_bits);
  const uint64_t spared = spares_minus_infinity && type.mantissa_bits > 0 ? sign | exponent : 0;
  if (type.size == 1) return any_matches<uint8_t>(bytes, exponent, exponent, spared);
  if (type.size == 2) return any_matches<uint16_t>(bytes, exponent, exponent, spared);
  if (type.size == 4) return any_matches<uint32_t>(bytes, exponent, exponent, spared);
  return any_matches<uint64_t>(bytes, exponent, exponent, spared);
}

bool may_be_non_finite(DType dtype) { return is_float(dtype) || is_complex(dtype); }

std::vector<NonFinite> find_non_finite(const Sources& sources, std::span<const Listed> tensors,
                                       const IoOptions& io) {
  std::vector<Scanned> scanned;
  for (const Listed& tensor : tensors) {
    const Spec& spec = *tensor.item.spec;
    scanned.push_back({tensor.name,
                       {{&sources, &tensor.item}},
                       Region::of(Box::whole(spec.shape)),
                       size_of(spec.dtype) < 4 ? DType::kFloat32 : spec.dtype});
  }
  std::vector<NonFinite> results(tensors.size());
  Mutex mutex;
  scan(scanned, io, [&](size_t index, const Region& part, auto data) {
    const DType dtype = scanned[index].dtype;
    const int64_t parts = is_float(dtype) ? 1 : 2;
    const NonFinite found = size_of(dtype) / parts == sizeof(float)
                                ? survey_numbers<float>(data[0], part, parts)
                                : survey_numbers<double>(data[0], part, parts);
    const MutexLock lock(mutex);
    NonFinite& total = results[index];
    total = {total.nans + found.nans, total.infinities + found.infinities,
             std::min(total.first, found.first)};
  });
  return results;
}

}  // namespace shardkeep
