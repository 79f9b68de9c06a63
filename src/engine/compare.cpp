#include "engine/compare.h"

#include <cmath>
#include <cstring>

#include "base/mutex.h"
#include "kernels/cast.h"

namespace shardkeep {
namespace {

DType common_dtype(const Pair& pair) {
  const DType a = pair.a.item->spec->dtype;
  return pair.as.value_or(a == pair.b.item->spec->dtype ? a : DType::kFloat64);
}

double value_at(const std::byte* element, DType dtype) {
  double value = 0;
  cast(reinterpret_cast<std::byte*>(&value), DType::kFloat64, element, dtype, 1);
  return value;
}

void merge(Mismatch& total, const Mismatch& more) {
  total.first = total.count == 0 ? more.first : std::min(total.first, more.first);
  total.count += more.count;
  total.both_nan += more.both_nan;
  if (more.largest &&
      (!total.largest || std::isnan(*more.largest) || *more.largest > *total.largest)) {
    total.largest = more.largest;
  }
}

Mismatch compare_part(const std::byte* a, const std::byte* b, const Region& region, DType dtype) {
  const auto item = static_cast<size_t>(size_of(dtype));
  Mismatch found;
  if (std::memcmp(a, b, static_cast<size_t>(region.size()) * item) == 0) return found;
  for (int64_t at = region.begin; at < region.end; ++at, a += item, b += item) {
    if (std::memcmp(a, b, item) == 0) continue;
    Mismatch one{1, at, std::nullopt};
    if (is_float(dtype)) {
      const double x = value_at(a, dtype);
      const double y = value_at(b, dtype);
      one.largest = std::abs(x - y);
      one.both_nan = std::isnan(x) && std::isnan(y) ? 1 : 0;
    }
    merge(found, one);
  }
  return found;
}

}  // namespace

std::vector<Mismatch> compare(std::span<const Pair> pairs, const IoOptions& io) {
  std::vector<Scanned> scanned;
  scanned.reserve(pairs.size());
  for (const Pair& pair : pairs) {
    scanned.push_back({pair.name, {pair.a, pair.b}, pair.region, common_dtype(pair)});
  }
  std::vector<Mismatch> results(pairs.size());
  Mutex mutex;
  scan(scanned, io, [&](size_t index, const Region& part, auto data) {
    const Mismatch found = compare_part(data[0], data[1], part, scanned[index].dtype);
    if (found.count == 0) return;
    const MutexLock lock(mutex);
    merge(results[index], found);
  });
  return results;
}

}  // namespace shardkeep
