// The flat buffers of Megatron's distributed optimizer, as its three formats store them.
#pragma once

#include <map>
#include <set>

#include "formats/tree/node.h"

namespace shardkeep::megatron {

constexpr const char* kMasterState = "param";

// The state of one model-parallel rank's parameters of one dtype, with the buckets end to end.
struct Buffer {
  std::map<std::string, Item> states;  // Of one dimension and one length. One is kMasterState.
  std::set<int64_t> bucket_starts;     // Empty if the format does not have them.
  // Where the files have cut it, which is at least around each parameter. Empty if they have not.
  std::set<int64_t> cuts;

  const Item& master() const { return states.at(kMasterState); }
  int64_t size() const { return master().spec->shape[0]; }
};

// Collects buffers, and fails if their parts do not fit together.
class BufferCollector {
 public:
  // For dp_reshardable. Returns false unless `key` ends as in ".bucket_idx_3.exp_avg".
  bool add_bucket(const std::string& key, const Item& item);
  // For dp_zero_gather_scatter and distrib_optim.pt: adds each buffer that is nested in `node`.
  void add_gathered(const tree::Node& node);

  bool is_empty() const { return buckets_.empty() && gathered_.empty(); }
  std::vector<Buffer> buffers() const;

 private:
  // By the kind of state, and then by the bucket's number.
  using Buckets = std::map<std::string, std::map<int64_t, Item>>;
  static Buffer joined_buckets(const Buckets& buckets);

  std::map<std::string, Buckets> buckets_;  // By the start of their keys.
  std::vector<Buckets> gathered_;
};

}  // namespace shardkeep::megatron
