// A small model, and its shards in Megatron's folders, for the tests and the fuzzing of guides.
#pragma once

#include <numeric>

#include "save/save.h"
#include "tools/convert.h"

namespace shardkeep::testing {

constexpr const char* kSmallGuide = R"(
layers h.{n}.*
first embed
last head, norm
tie head = embed
pad embed, head size=7 multiple=2
split embed, head
split *.qkv heads=6,1,1
split *.up sections=1,1
split *.down dim=1
average norm
rename h.{n}.qkv -> q.{n}, k.{n}, v.{n} sections=6,1,1 transpose
rename h.{n}.up -> ups sections=1,1 groups=3
)";

inline void write_as_megatron(const Checkpoint& source, const std::shared_ptr<Store>& store,
                              const std::string& path, int tp, int pp) {
  const auto ignore = [](auto&&...) {};
  Conversion conversion{&source, store, path, {}, Replace::kNo, {1, 2 * kMiB, {}, {}},
                        ignore,  ignore};
  conversion.tp = tp;
  conversion.pp = pp;
  convert(conversion, "megatron");
}

// Whole in "/whole", and on two stages of two ranks in "/shards". No two elements are equal.
inline void write_small_megatron(const std::shared_ptr<Store>& store) {
  const std::map<std::string, Dims> shapes = {
      {"embed", {7, 3}},   {"norm", {3}},       {"h.0.qkv", {16, 3}}, {"h.1.qkv", {16, 3}},
      {"h.0.up", {12, 3}}, {"h.1.up", {12, 3}}, {"h.0.down", {3, 6}}, {"h.1.down", {3, 6}}};
  std::vector<float> values(64 * shapes.size());
  std::iota(values.begin(), values.end(), 1.0F);
  State state(0);
  float* next = values.data();
  for (const auto& [name, shape] : shapes) {
    const Spec spec{Kind::kTensor, Scope::kShared, DType::kFloat32, shape, ""};
    state.add_tensor("model/" + name,
                     state.add_layout(name, spec, Whole{}, shape, dense_strides(shape, 4)), next);
    next += volume(shape);
  }
  state.finish();
  save(
      store, "/whole", *lone_group(), [&]() -> const State& { return state; }, Replace::kNo, {},
      kSmallGuide);
  write_as_megatron(open_checkpoint(store, "/whole"), store, "/shards", 2, 2);
}

}  // namespace shardkeep::testing
