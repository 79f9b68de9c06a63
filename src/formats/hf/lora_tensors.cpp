#include "formats/hf/lora_tensors.h"

#include "base/error.h"
#include "formats/hf/names.h"

namespace shardkeep::hf {
namespace {

struct LayerPart {
  std::string_view suffix;
  Item LoraLayer::* member;
};

constexpr std::array<LayerPart, 7> kLayerParts = {{
    {".lora_A.weight", &LoraLayer::a},
    {".lora_B.weight", &LoraLayer::b},
    {".lora_B.bias", &LoraLayer::bias},
    {".lora_embedding_A", &LoraLayer::a},
    {".lora_embedding_B", &LoraLayer::b},
    {".lora_magnitude_vector", &LoraLayer::magnitude},
    {".lora_magnitude_vector.weight", &LoraLayer::magnitude},
}};

// Removes each occurrence of `word` as a whole part of a dotted name, other than the first part.
std::string without_word(std::string name, std::string_view word) {
  const std::string part = fmt::format(".{}.", word);
  name += '.';
  for (size_t at = name.find(part); at != std::string::npos; at = name.find(part, at))
    name.erase(at, part.size() - 1);
  name.pop_back();
  return name;
}

std::string without_wrappers(const std::string& name) {
  return without_word(without_word(name, "base_layer"), "token_adapter");
}

}  // namespace

LoraTensors::LoraTensors(const std::vector<Entry>& adapter) {
  constexpr std::string_view kTokens = ".trainable_tokens_delta";
  std::map<std::string, LoraLayer> wrappers;
  for (const Entry& entry : adapter) {
    if (entry.spec().kind != Kind::kTensor || !entry.name.starts_with(kModel)) continue;
    std::string key = key_in_model(entry.name);
    if (key.starts_with(kPeftPrefix)) key.erase(0, kPeftPrefix.size());
    const auto* part = std::ranges::find_if(
        kLayerParts, [&](const LayerPart& one) { return key.ends_with(one.suffix); });
    const bool is_trained = part != kLayerParts.end() || key.ends_with(kTokens);
    if (is_trained ? !is_float(entry.spec().dtype) || size_of(entry.spec().dtype) == 1
                   : key.find(".lora_") != std::string::npos) {
      fail(Fault::kInvalid, "the adapter has {}, {}, which is no part of LoRA that can be merged",
           quote(key), to_string(entry.spec()));
    }
    if (part != kLayerParts.end()) {
      LoraLayer& layer = wrappers[key.substr(0, key.size() - part->suffix.size())];
      layer.*part->member = entry.item;
      if (part->suffix.starts_with(".lora_embedding")) layer.is_embedding = true;
    } else if (key.ends_with(kTokens)) {
      tokens[without_wrappers(key.substr(0, key.size() - kTokens.size()))] = entry.item;
    } else if (const std::string own = without_word(key, "original_module"); own != key) {
      originals[without_wrappers(own)] = entry.item;
    } else {
      whole[without_wrappers(key)] = entry.item;
    }
  }
  // Saved biases and embedding layers repeat a module's trained copy under a longer name.
  std::erase_if(whole, [&](const auto& tensor) {
    const size_t end = tensor.first.find(".modules_to_save.");
    if (end == std::string::npos) return false;
    const std::string module = tensor.first.substr(0, end + 1);
    for (auto other = whole.lower_bound(module);
         other != whole.end() && other->first.starts_with(module); ++other) {
      if (!other->first.starts_with(module + "modules_to_save.")) return true;
    }
    return false;
  });
  for (auto& [name, layer] : wrappers) {
    layer.module = without_wrappers(name);
    if (!layer.a.spec || !layer.b.spec)
      fail(Fault::kInvalid, "the adapter lacks lora_{} of {}", layer.a.spec ? 'B' : 'A',
           quote(name));
    layers.emplace(layer.module, layer);
  }
}

}  // namespace shardkeep::hf
