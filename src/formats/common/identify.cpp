#include "formats/common/identify.h"

#include <map>

namespace shardkeep {
namespace {

struct Bucket {
  std::vector<size_t> masters;
  std::vector<const Item*> candidates;
};

// All in the bucket agree up to element `at`.
void narrow(CheckpointBuilder& builder, const std::vector<Item>& masters, const Bucket& bucket,
            int64_t at, std::vector<const Item*>& found) {
  constexpr int64_t kFirstSample = 256;
  constexpr int64_t kMostCompared = 64 * kKiB;
  if (bucket.masters.empty() || bucket.candidates.empty()) return;
  if (at > 0 && bucket.masters.size() == 1 && bucket.candidates.size() == 1) {
    found[bucket.masters[0]] = bucket.candidates[0];
    return;
  }
  if (at >= std::min(volume(bucket.candidates[0]->spec->shape), kMostCompared)) return;
  const DType dtype = bucket.candidates[0]->spec->dtype;
  const int64_t count = std::max(kFirstSample, 3 * at);
  std::map<std::string, Bucket> by_values;
  for (const Item* candidate : bucket.candidates) {
    if (candidate->spec->dtype != dtype) return;
    by_values[builder.sample(*candidate, at, count, dtype)].candidates.push_back(candidate);
  }
  for (const size_t master : bucket.masters)
    by_values[builder.sample(masters[master], at, count, dtype)].masters.push_back(master);
  for (const auto& [values, alike] : by_values) narrow(builder, masters, alike, at + count, found);
}

}  // namespace

std::vector<const Item*> identify(CheckpointBuilder& builder, const std::vector<Item>& masters,
                                  const std::vector<Item>& weights) {
  std::map<Dims, Bucket> by_shape;
  for (size_t i = 0; i < masters.size(); ++i) by_shape[masters[i].spec->shape].masters.push_back(i);
  for (const Item& weight : weights) by_shape[weight.spec->shape].candidates.push_back(&weight);
  std::vector<const Item*> found(masters.size());
  for (const auto& [shape, bucket] : by_shape) narrow(builder, masters, bucket, 0, found);
  return found;
}

}  // namespace shardkeep
