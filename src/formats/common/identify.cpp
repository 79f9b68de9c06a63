#include "formats/common/identify.h"

#include <set>

namespace shardkeep {
namespace {

class Identifier {
 public:
  Identifier(CheckpointBuilder& builder, const std::vector<Item>& masters,
             const std::vector<Item>& candidates)
      : builder_(builder), masters_(masters), candidates_(candidates), found_(masters.size()) {}

  std::vector<const Item*> run() && {
    std::map<Dims, Bucket> by_shape;
    for (size_t i = 0; i < masters_.size(); ++i)
      by_shape[masters_[i].spec->shape].masters.push_back(i);
    for (const Item& candidate : candidates_) {
      by_shape[candidate.spec->shape].candidates.push_back(&candidate);
    }
    for (const auto& [shape, bucket] : by_shape) narrow(bucket, 0, volume(shape));
    return std::move(found_);
  }

 private:
  struct Bucket {
    std::vector<size_t> masters;
    std::vector<const Item*> candidates;
  };

  // All in the bucket agree up to element `at`.
  void narrow(const Bucket& bucket, int64_t at, int64_t size) {
    constexpr int64_t kFirstSample = 256;
    constexpr int64_t kMostCompared = 64 * kKiB;
    if (bucket.masters.empty() || bucket.candidates.empty()) return;
    if (at > 0 && bucket.masters.size() == 1 && bucket.candidates.size() == 1) {
      found_[bucket.masters[0]] = bucket.candidates[0];
      return;
    }
    if (at >= std::min(size, kMostCompared)) return;
    const int64_t count = std::max(kFirstSample, 3 * at);
    std::map<std::pair<DType, std::string>, Bucket> by_values;
    std::set<DType> dtypes;
    for (const Item* candidate : bucket.candidates) {
      const DType dtype = *dtypes.insert(candidate->spec->dtype).first;
      by_values[{dtype, builder_.sample(*candidate, at, count, dtype)}].candidates.push_back(
          candidate);
    }
    if (dtypes.size() > 1) return;
    for (const size_t master : bucket.masters) {
      const DType dtype = *dtypes.begin();
      by_values[{dtype, builder_.sample(masters_[master], at, count, dtype)}].masters.push_back(
          master);
    }
    for (const auto& [values, alike] : by_values) narrow(alike, at + count, size);
  }

  CheckpointBuilder& builder_;
  const std::vector<Item>& masters_;
  const std::vector<Item>& candidates_;
  std::vector<const Item*> found_;
};

}  // namespace

std::vector<const Item*> identify(CheckpointBuilder& builder, const std::vector<Item>& masters,
                                  const std::vector<Item>& weights) {
  return Identifier(builder, masters, weights).run();
}

}  // namespace shardkeep
