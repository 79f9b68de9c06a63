// Reads and writes Hugging Face's folders: a model, an adapter or a Trainer's step.
#pragma once

#include <array>

#include "export/conversion.h"

namespace shardkeep::hf {

// Weights are in "<stem><suffix>", or in "<stem>-<i>-of-<n><suffix>" with an index.
struct Naming {
  std::string_view stem;
  std::string_view suffix;
  std::string_view config;

  std::string single() const { return std::string(stem) + std::string(suffix); }
  std::string index() const { return single() + ".index.json"; }
  std::string shard(int64_t number, int64_t count) const;
  // Returns the number and the count in a shard's name.
  std::optional<std::vector<int64_t>> numbers_of(const std::string& name) const;
  bool has(const std::string& name) const {
    return name == single() || name == index() || numbers_of(name);
  }
};

// In the order in which they are preferred.
inline constexpr std::array<Naming, 6> kNamings = {{
    {"model", ".safetensors", "config.json"},
    {"pytorch_model", ".bin", "config.json"},
    {"adapter_model", ".safetensors", "adapter_config.json"},
    {"adapter_model", ".bin", "adapter_config.json"},
    {"diffusion_pytorch_model", ".safetensors", "config.json"},
    {"diffusion_pytorch_model", ".bin", "config.json"},
}};

inline constexpr const Naming& kAdapter = kNamings[2];
inline constexpr const Naming& kDiffusers = kNamings[4];

// Returns the naming of a file of weights; null for any other file.
const Naming* naming_of(const std::string& name);
// Reads an index: each tensor's key and file, in the index's order.
std::vector<std::pair<std::string, std::string>> read_weight_map(Store& store,
                                                                 const std::string& path);

// `path` is the folder or its config. A shard or the index gives all weights, and nothing else.
std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status);

void write(const Conversion& conversion);
std::vector<Entry> plan(const Conversion& conversion);

}  // namespace shardkeep::hf
