// Finds the tensors of a base model that a LoRA adapter changes.
#pragma once

#include <ranges>
#include <set>

#include "formats/hf/lora_config.h"
#include "formats/hf/lora_tensors.h"

namespace shardkeep::hf {

// What comes before the last dot; empty if there is none.
std::string parent_module(const std::string& name);

// Keys and modules are named as in the model without the adapter. Its arguments are those of
// `merge_lora`.
class LoraTargets {
 public:
  LoraTargets(const std::vector<Entry>& base, const std::vector<Entry>& adapter,
              std::string_view config);

  // The keys that the adapter changes, and the base lacks.
  std::vector<std::string> missing() const;

 protected:
  using Places = std::map<std::string, size_t>;

  bool has(const std::string& key) const { return places_.contains(key); }
  // The module's own parameters that `target_parameters` names.
  std::vector<std::string> parameters_of(const std::string& module) const;
  // Whether a square weight is stored as [inputs, outputs]. Fails if nothing tells.
  bool is_conv1d(const std::string& module) const;

  LoraConfig config_;
  LoraTensors tensors_;
  Places places_;  // In the base, by key.

 private:
  std::ranges::subrange<Places::const_iterator> keys_below(const std::string& module) const;
  bool is_new_head(const std::string& key) const;
  void find_layouts(const std::vector<Entry>& base);

  // For a module, or "" for all: whether the layers in it whose shapes tell are of type Conv1D.
  std::map<std::string, std::set<bool>> layouts_;
};

}  // namespace shardkeep::hf
