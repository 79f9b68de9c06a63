// A model of 1,000 weights, and the states of the ranks of jobs that train it. Shared with a test.
#pragma once

#include <fmt/core.h>

#include <numeric>
#include <unordered_map>

#include "base/numbers.h"
#include "native/manifest.h"
#include "native/offsets.h"
#include "plan/description.h"
#include "store/memory.h"

namespace shardkeep::simulation {

constexpr int kStages = 16;
constexpr int kTensorParallel = 8;

struct Weight {
  std::string name;
  Dims shape;
  int split;  // The dimension that tensor parallelism cuts, or Placement::kReplicate.
  int stage;
};

// A decoder of 355 billion parameters with a small image encoder in front. Every layer has an MLP
// of another width, so few tensors can be planned as one, and most shapes do not divide evenly.
inline std::vector<Weight> model() {
  constexpr int64_t kHidden = 16384;
  constexpr int64_t kVocabulary = 128259;
  constexpr int kLayers = 110;
  constexpr int kComplete = Placement::kReplicate;
  std::vector<Weight> all = {{"vision.patches.weight", {1280, 3, 14, 14}, kComplete, 0},
                             {"vision.patches.bias", {1280}, kComplete, 0},
                             {"vision.positions", {1, 257, 1280}, kComplete, 0},
                             {"vision.up.weight", {5125, 1280}, 0, 0},
                             {"vision.up.bias", {5125}, 0, 0},
                             {"vision.down.weight", {kHidden, 5125}, 1, 0},
                             {"vision.down.bias", {kHidden}, kComplete, 0},
                             {"embed_tokens.weight", {kVocabulary, kHidden}, 0, 0}};
  for (int layer = 0; layer < kLayers; ++layer) {
    const int64_t width = 51900 + (layer * 47 % kLayers * 25);
    const auto add = [&](const char* name, const Dims& shape, int split) {
      // The first and the last stage have six layers, and the others seven.
      all.push_back(
          {fmt::format("layers.{}.{}.weight", layer, name), shape, split, (layer + 1) / 7});
    };
    add("input_layernorm", {kHidden}, kComplete);
    add("self_attn.q_proj", {kHidden, kHidden}, 0);
    add("self_attn.k_proj", {1024, kHidden}, 0);
    add("self_attn.v_proj", {1024, kHidden}, 0);
    add("self_attn.o_proj", {kHidden, kHidden}, 1);
    add("post_attention_layernorm", {kHidden}, kComplete);
    add("mlp.gate_proj", {width, kHidden}, 0);
    add("mlp.up_proj", {width, kHidden}, 0);
    add("mlp.down_proj", {kHidden, width}, 1);
  }
  all.push_back({"norm.weight", {kHidden}, kComplete, kStages - 1});
  all.push_back({"lm_head.weight", {kVocabulary, kHidden}, 0, kStages - 1});
  return all;
}

struct Layout {
  int ranks = 1;
  int replicas = 1;    // Of FSDP.
  int64_t bucket = 0;  // If set, it is TP x PP x DP, with flat buffers of about so many elements.
  bool has_optimizer = true;

  // The number of sets of ranks that can take writes off each other, and a rank's set.
  int pools() const { return bucket > 0 ? kStages : ranks / replicas; }
  int pool_of(int rank) const { return bucket > 0 ? rank / (ranks / kStages) : rank % pools(); }
};

// Chunk `index` of `count`, as torch.chunk cuts.
inline Box chunk_of(const Dims& shape, int dim, int64_t count, int64_t index) {
  Box box = Box::whole(shape);
  if (dim == Placement::kReplicate) return box;
  const auto d = static_cast<size_t>(dim);
  const int64_t size = ceil_div(shape[d], count);
  box.offset[d] = std::min(shape[d], size * index);
  box.shape[d] = std::min(size, shape[d] - box.offset[d]);
  return box;
}

// Weights in bfloat16, and for each a master and two moments in float32.
class Job {
 public:
  explicit Job(const Layout& layout) : layout_(layout) {}

  // Its tensors overlap in memory that reads as zeros, and that lives as long as this.
  State state_of(int rank) const {
    State state(rank);
    layout_.bucket > 0 ? add_stage(state) : add_on_mesh(state);
    state.finish();
    return state;
  }

  Descriptions descriptions() const {
    Descriptions all;
    std::array<std::unordered_map<std::string, size_t>, kSections> places;
    Description description;
    for (int rank = 0; rank < layout_.ranks; ++rank) {
      // The ranks of a mesh all say the same.
      if (layout_.bucket > 0 || rank == 0) description = describe(state_of(rank));
      for (size_t s = 0; s < kSections; ++s) {
        const auto [place, added] = places.at(s).try_emplace(description.at(s), all.at(s).size());
        if (added) all.at(s).push_back({description.at(s), {}});
        all.at(s)[place->second].ranks.push_back(rank);
      }
    }
    return all;
  }

 private:
  void add(State& state, const Weight& weight, bool slots, const Sharding& sharding,
           const Dims& local) const {
    if (slots && !layout_.has_optimizer) return;
    const DType dtype = slots ? DType::kFloat32 : DType::kBFloat16;
    const uint32_t form =
        state.add_layout(weight.name, {Kind::kTensor, Scope::kShared, dtype, weight.shape, "torch"},
                         sharding, local, dense_strides(local, size_of(dtype)));
    const auto name = [&](std::string text) {
      state.add_tensor(std::move(text), form, zeros_.data() + (64 * state.entries().size()));
    };
    if (!slots) return name("model/" + weight.name);
    for (const char* slot : {"/master", "/exp_avg", "/exp_avg_sq"})
      name("optimizer/" + weight.name + slot);
  }

  void add_on_mesh(State& state) const {
    const int shards = layout_.pools();
    std::vector<int> ranks(static_cast<size_t>(layout_.ranks));
    std::iota(ranks.begin(), ranks.end(), 0);
    const Sharding mesh = OnMesh{{layout_.replicas, shards}, ranks, {{}, {0}}};
    for (const bool slots : {false, true}) {
      for (const Weight& weight : model_)
        add(state, weight, slots, mesh,
            chunk_of(weight.shape, 0, shards, state.rank() % shards).shape);
    }
  }

  // The same on all tensor-parallel ranks, so that these cut a weight which they share alike.
  static int64_t room_for(const Weight& weight) {
    return chunk_of(weight.shape, weight.split, kTensorParallel, 0).volume();
  }

  // As Megatron has it: each buffer is cut evenly among the data-parallel ranks, across weights.
  void add_stage(State& state) const {
    const int peers = layout_.ranks / kStages / kTensorParallel;
    const int peer = state.rank() / kTensorParallel % peers;
    std::vector<std::pair<const Weight*, Box>> buffer;
    int64_t elements = 0;
    const auto close_buffer = [&] {
      const int64_t share = ceil_div(elements, peers);
      int64_t begin = share * peer;  // From the start of the weight.
      for (const auto& [weight, box] : std::exchange(buffer, {})) {
        const int64_t first = std::clamp<int64_t>(begin, 0, box.volume());
        const int64_t last = std::clamp<int64_t>(begin + share, 0, box.volume());
        add(state, *weight, true, ByHand{{box}, 0, first}, {last - first});
        begin -= room_for(*weight);
      }
      elements = 0;
    };
    for (const Weight& weight : model_) {
      if (weight.stage != layout_.pool_of(state.rank())) continue;
      const Box box =
          chunk_of(weight.shape, weight.split, kTensorParallel, state.rank() % kTensorParallel);
      add(state, weight, false, ByHand{{box}}, box.shape);
      buffer.emplace_back(&weight, box);
      elements += room_for(weight);
      if (elements >= layout_.bucket) close_buffer();
    }
    close_buffer();
  }

  Layout layout_;
  std::vector<Weight> model_ = model();
  Memory zeros_ = Memory::allocate(kGiB);
};

struct Balance {
  double busiest = 0;  // The bytes of the busiest writer, over the mean.
  double least = 0;    // What that is under a perfect plan.
};

inline Balance balance_of(const Index& index, const Layout& layout) {
  const native::Offsets offsets(index);
  std::vector<double> loads(static_cast<size_t>(layout.ranks));
  std::vector<double> pools(static_cast<size_t>(layout.pools()));
  for (const auto& [number, sizes] : offsets.data_sizes()) {
    for (size_t rank = 0; rank < loads.size(); ++rank) {
      loads[rank] += static_cast<double>(sizes[rank]);
      pools[static_cast<size_t>(layout.pool_of(static_cast<int>(rank)))] +=
          static_cast<double>(sizes[rank]);
    }
  }
  const double total = std::reduce(loads.begin(), loads.end());
  return {std::ranges::max(loads) * layout.ranks / total,
          std::ranges::max(pools) * layout.pools() / total};
}

// With made-up digests for the files of the ranks, whose headers all have one size.
inline native::Manifest manifest_of(const Index& index, std::string_view stored_index,
                                    int64_t header_size) {
  native::Manifest manifest{native::Attempt::first(), 1000, index.world_size, {}};
  const native::Offsets offsets(index);
  for (int rank = 0; rank < index.world_size; ++rank) {
    native::RankRecord record{rank, {}, native::TextRecord::of(""), {}};
    for (const auto& [number, sizes] : offsets.data_sizes()) {
      const int64_t size = sizes[static_cast<size_t>(rank)];
      if (size > 0)
        record.data.push_back(
            {number, header_size + size, header_size, mix(0, manifest.ranks.size())});
    }
    manifest.ranks.push_back(std::move(record));
  }
  manifest.ranks[0].index = native::TextRecord::of(stored_index);
  return manifest;
}

}  // namespace shardkeep::simulation
