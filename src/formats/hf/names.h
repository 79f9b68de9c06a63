// The names of a model's tensors in a checkpoint, and their keys in Hugging Face's files.
#pragma once

#include "base/text.h"
#include "tensor/catalog.h"

namespace shardkeep::hf {

constexpr std::string_view kModel = "model/";

inline std::string name_in_model(const std::string& key) {
  return std::string(kModel) + escape_key(key);
}

// `name` begins with kModel.
inline std::string key_in_model(const std::string& name) {
  return unescape_key(name.substr(kModel.size()));
}

inline bool is_in_numbered_layer(std::string_view name) {
  return std::ranges::any_of(split_text(name, "."), [](auto word) { return !!parse_digits(word); });
}

// Whether it may be an embedding or a head.
inline bool is_table(const Entry& weight) {
  return weight.spec().shape.size() == 2 && !is_in_numbered_layer(weight.name);
}

// What PEFT puts before the keys of a model that it wraps.
constexpr std::string_view kPeftPrefix = "base_model.model.";

}  // namespace shardkeep::hf
