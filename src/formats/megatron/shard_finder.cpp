#include "formats/megatron/shard_finder.h"

#include "base/parallel.h"
#include "engine/io_options.h"
#include "tensor/views.h"

namespace shardkeep::megatron {
namespace {

constexpr int64_t kHeadSize = 64;

std::vector<Box> boxes_in(const Item& item) {
  const Box whole = Box::whole(item.spec->shape);
  std::set<Box> boxes;
  item.pieces(whole, [&](const Piece& piece) {
    if (const auto box = intersect(piece.box, whole)) boxes.insert(*box);
  });
  return {boxes.begin(), boxes.end()};
}

}  // namespace

ShardFinder::ShardFinder(CheckpointBuilder& builder, const std::vector<NamedWeight>& weights,
                         const RegistrationOrder& order)
    : builder_(builder) {
  std::vector<std::vector<std::pair<WeightShard, std::string>>> found(weights.size());
  parallel_for(std::ssize(weights), default_threads(), [&](int64_t index, int) {
    const auto at = static_cast<size_t>(index);
    const auto& [name, item] = weights[at];
    const Spec& spec = *item.spec;
    if (!is_float(spec.dtype) || spec.bytes() == 0 || !order.may_be_trained(name)) return;
    for (const Box& box : boxes_in(item)) {
      const Item values = patchwork(item, box.shape, {{item, box, Box::whole(box.shape).offset}});
      found[at].emplace_back(
          WeightShard{at, box, values, std::ssize(found[at]), {}, order.position_of(name)},
          builder.sample(values, 0, kHeadSize, spec.dtype));
    }
  });
  std::vector<std::string> heads;
  for (auto& of_weight : found) {
    for (auto& [shard, head] : of_weight) {
      shards_.push_back(std::move(shard));
      heads.push_back(std::move(head));
    }
  }
  number_ranks();
  for (size_t at = 0; at < shards_.size(); ++at) {
    const WeightShard& shard = shards_[at];
    by_head_[{shard.values.spec->dtype, std::min(shard.size(), kHeadSize)}].emplace(
        std::move(heads[at]), &shard);
  }
}

// A weight that is cut along its columns has one shard for each tensor-parallel rank. Others may
// have two, for gate and up. Experts have a tensor parallelism of their own.
void ShardFinder::number_ranks() {
  std::map<size_t, int64_t> counts;
  std::map<bool, int64_t> ranks;
  for (const WeightShard& shard : shards_) {
    const int64_t count = ++counts[shard.weight];
    int64_t& most = ranks[shard.position.expert.has_value()];
    if (shard.box.offset.size() > 1 && shard.box.offset[1] > 0) most = std::max(most, count);
  }
  for (WeightShard& shard : shards_) {
    const int64_t size = ranks[shard.position.expert.has_value()];
    if (size > 1 && counts[shard.weight] % size == 0) shard.tp = shard.number % size;
  }
}

std::string ShardFinder::fingerprint(const Item& item, int64_t start, int64_t size, DType dtype,
                                     bool is_thorough) const {
  constexpr int64_t kWindows = 8;
  const int64_t window = std::min<int64_t>(size, is_thorough ? 4096 : 256);
  if (is_thorough && size <= kWindows * window) return builder_.sample(item, start, size, dtype);
  std::string bytes;
  for (int64_t number = is_thorough ? 0 : kWindows; number <= kWindows; ++number) {
    const int64_t at = size - window - ((size - window) / kWindows * (kWindows - number));
    bytes += builder_.sample(item, start + at, window, dtype);
  }
  return bytes;
}

std::vector<const WeightShard*> ShardFinder::matches(const Buffer& buffer, int64_t start) {
  std::vector<const WeightShard*> found;
  for (const auto& [form, shards] : by_head_) {
    const auto [first, last] =
        shards.equal_range(builder_.sample(buffer.master(), start, form.second, form.first));
    for (auto one = first; one != last; ++one) {
      if (start + one->second->size() <= buffer.size()) found.push_back(one->second);
    }
  }
  const bool is_thorough = found.size() > 1;
  std::map<std::pair<DType, int64_t>, std::string> masters;
  std::erase_if(found, [&](const WeightShard* shard) {
    const DType dtype = shard->values.spec->dtype;
    std::string passing;
    std::string& own = is_thorough ? fingerprints_[shard] : passing;
    if (own.empty()) own = fingerprint(shard->values, 0, shard->size(), dtype, is_thorough);
    std::string& master = masters[{dtype, shard->size()}];
    if (master.empty())
      master = fingerprint(buffer.master(), start, shard->size(), dtype, is_thorough);
    return own != master;
  });
  std::ranges::sort(found);
  return found;
}

}  // namespace shardkeep::megatron
