// Finds the shards of weights whose values a buffer's master weights have at some position.
#pragma once

#include "catalog/builder.h"
#include "formats/megatron/buffers.h"
#include "formats/megatron/order.h"

namespace shardkeep::megatron {

// A box of a weight whose elements lie in one stretch of a buffer, if the weight is trained.
struct WeightShard {
  size_t weight = 0;  // Its number among those given.
  Box box;
  Item values;
  int64_t number = 0;         // Among the weight's shards.
  std::optional<int64_t> tp;  // Nothing if all tensor-parallel ranks have it.
  RegistrationOrder::Position position;

  int64_t size() const { return box.volume(); }
};

struct NamedWeight {
  std::string name;
  Item item;  // Its pieces are the shards that ranks had, or their gate and up halves.
};

class ShardFinder {
 public:
  // It reads the first values of each shard.
  ShardFinder(CheckpointBuilder& builder, const std::vector<NamedWeight>& weights,
              const RegistrationOrder& order);

  const std::vector<WeightShard>& shards() const { return shards_; }
  // The shards that the masters from `start` on round to. There are several only if those are
  // equal, as far as samples from all over them show.
  std::vector<const WeightShard*> matches(const Buffer& buffer, int64_t start);

 private:
  void number_ranks();
  // Samples of `size` elements of `item`, from `start` on.
  std::string fingerprint(const Item& item, int64_t start, int64_t size, DType dtype,
                          bool is_thorough) const;

  CheckpointBuilder& builder_;
  std::vector<WeightShard> shards_;
  // By the dtype and the number of their first values, and then by those values.
  std::map<std::pair<DType, int64_t>, std::unordered_multimap<std::string, const WeightShard*>>
      by_head_;
  std::unordered_map<const WeightShard*, std::string> fingerprints_;
};

}  // namespace shardkeep::megatron
