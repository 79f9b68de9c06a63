#include "formats/megatron/buffers.h"

#include "base/error.h"
#include "base/text.h"
#include "tensor/views.h"

namespace shardkeep::megatron {

bool BufferCollector::add_bucket(const std::string& key, const Item& item) {
  constexpr std::string_view kBucket = ".bucket_idx_";
  const size_t at = key.rfind(kBucket);
  if (at == std::string::npos) return false;
  const std::string rest = key.substr(at + kBucket.size());
  const size_t dot = rest.find('.');
  const auto number = parse_digits(rest.substr(0, dot));
  if (!number || dot == std::string::npos) return false;
  buckets_[key.substr(0, at)][rest.substr(dot + 1)].emplace(*number, item);
  return true;
}

void BufferCollector::add_gathered(const tree::Node& node) {
  const tree::Node* master = node.find(kMasterState);
  if (master == nullptr || !master->has_tensors()) {
    for (const auto& [key, member] : node.members) add_gathered(member);
    return;
  }
  Buckets& buckets = gathered_.emplace_back();
  for (const auto& [key, state] : node.members) {
    if (state.form == tree::Node::kTensor) buckets[key.text][0] = state.item;
    for (const auto& [position, bucket] : state.members) {  // Older files have a list of them.
      if (bucket.form == tree::Node::kTensor)
        buckets[key.text].emplace(std::ssize(buckets[key.text]), bucket.item);
    }
  }
}

Buffer BufferCollector::joined_buckets(const Buckets& buckets) {
  Buffer buffer;
  for (const auto& [state, by_number] : buckets) {
    std::vector<Slab> slabs;
    for (const auto& [number, item] : by_number) {
      const Spec& spec = *item.spec;
      if (number != std::ssize(slabs) || spec.shape.size() != 1 ||
          spec.dtype != by_number.begin()->second.spec->dtype)
        fail(Fault::kInvalid, "the buckets of its {} do not fit together", printable(state));
      slabs.push_back({item, 0, spec.shape[0]});
    }
    buffer.states[state] = joined(slabs, 0);
  }
  if (!buffer.states.contains(kMasterState) || !is_float(buffer.master().spec->dtype))
    fail(Fault::kInvalid, "its buckets have no master weights, or only their remainders");
  for (const auto& [state, item] : buffer.states) {
    if (item.spec->shape[0] != buffer.size())
      fail(Fault::kInvalid, "its {} is not laid out as its master weights are", printable(state));
  }
  return buffer;
}

std::vector<Buffer> BufferCollector::buffers() const {
  std::vector<Buffer> all;
  all.reserve(gathered_.size() + buckets_.size());
  for (const Buckets& buckets : gathered_) all.push_back(joined_buckets(buckets));
  for (const auto& [key, buckets] : buckets_) {
    Buffer& buffer = all.emplace_back(joined_buckets(buckets));
    int64_t start = 0;
    for (const auto& [number, item] : buckets.at(kMasterState)) {
      buffer.bucket_starts.insert(start);
      item.boxes([&](const StoredBox& chunk) { buffer.cuts.insert(start + chunk.box.offset[0]); });
      start += item.spec->shape[0];
    }
    buffer.cuts.insert(start);
  }
  return all;
}

}  // namespace shardkeep::megatron
