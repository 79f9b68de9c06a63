#include "formats/hf/lora_targets.h"

#include "base/error.h"
#include "formats/hf/names.h"

namespace shardkeep::hf {

std::string parent_module(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

LoraTargets::LoraTargets(const std::vector<Entry>& base, const std::vector<Entry>& adapter,
                         std::string_view config)
    : config_(config), tensors_(adapter) {
  for (size_t i = 0; i < base.size(); ++i) {
    if (base[i].spec().kind == Kind::kTensor && base[i].name.starts_with(kModel))
      places_[key_in_model(base[i].name)] = i;
  }
  find_layouts(base);
}

std::vector<std::string> LoraTargets::missing() const {
  std::set<std::string> keys;
  for (const auto& [module, layer] : tensors_.layers) {
    if (parameters_of(module).size() < tensors_.layers.count(module) &&
        (tensors_.layers.count(module) > 1 || !has(module + ".weight")))
      keys.insert(module + ".weight");
  }
  for (const auto& [module, rows] : tensors_.tokens) {
    if (!has(module + ".weight")) keys.insert(module + ".weight");
  }
  for (const auto& [key, item] : tensors_.whole) {
    if (!has(key) && !is_new_head(key)) keys.insert(key);
  }
  return {keys.begin(), keys.end()};
}

std::ranges::subrange<LoraTargets::Places::const_iterator> LoraTargets::keys_below(
    const std::string& module) const {
  static_assert('.' + 1 == '/');
  return {places_.lower_bound(module + '.'), places_.lower_bound(module + '/')};
}

std::vector<std::string> LoraTargets::parameters_of(const std::string& module) const {
  std::vector<std::string> keys;
  for (const auto& [key, place] : keys_below(module)) {
    if (parent_module(key) == module && config_.targets_parameter(key)) keys.push_back(key);
  }
  return keys;
}

// A model for a task may have a head that its pretrained base lacks.
bool LoraTargets::is_new_head(const std::string& key) const {
  const std::string module(config_.saved_module_of(key));
  return !module.empty() && parent_module(module).empty() && keys_below(module).empty();
}

// A bias has the length of the outputs, and so shows them in a weight that is not square.
void LoraTargets::find_layouts(const std::vector<Entry>& base) {
  for (const auto& [key, place] : places_) {
    const Dims& shape = base[place].spec().shape;
    if (!key.ends_with(".weight") || shape.size() != 2 || shape[0] == shape[1]) continue;
    const std::string module = parent_module(key);
    if (!has(module + ".bias")) continue;
    const Dims& bias = base[places_.at(module + ".bias")].spec().shape;
    if (bias != Dims{shape[0]} && bias != Dims{shape[1]}) continue;
    layouts_[parent_module(module)].insert(bias[0] == shape[1]);
    layouts_[""].insert(bias[0] == shape[1]);
  }
}

// PEFT learns this from the layer's type. A Conv1D always has a bias, and its neighbours are of its
// type. Without those, the rest of the model must agree with the config.
bool LoraTargets::is_conv1d(const std::string& module) const {
  if (!has(module + ".bias")) return false;
  const std::string parent = parent_module(module);
  const bool has_neighbours = !parent.empty() && layouts_.contains(parent);
  const auto found = layouts_.find(has_neighbours ? parent : "");
  std::set<bool> layouts = found == layouts_.end() ? std::set<bool>() : found->second;
  if (!has_neighbours) layouts.insert(config_.says_fan_in_fan_out());
  if (layouts.size() == 1) return *layouts.begin();
  fail(Fault::kInvalid,
       "{} has a square weight, and the model's other layers and the adapter's fan_in_fan_out "
       "disagree on whether it is a Linear or a Conv1D. Correct that setting, or merge with PEFT",
       quote(module));
}

}  // namespace shardkeep::hf
