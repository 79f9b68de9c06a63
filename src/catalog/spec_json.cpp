#include "catalog/spec_json.h"

#include <array>

namespace shardkeep {
namespace {

template <typename Enum, size_t kCount>
using Words = std::array<std::pair<Enum, std::string_view>, kCount>;
constexpr Words<Kind, 3> kKinds = {
    {{Kind::kTensor, "tensor"}, {Kind::kValue, "value"}, {Kind::kContainer, "container"}}};
constexpr Words<Scope, 4> kScopes = {{{Scope::kShared, "shared"},
                                      {Scope::kCopies, "copies"},
                                      {Scope::kBuffer, "buffer"},
                                      {Scope::kPerRank, "rank"}}};

template <typename Enum, size_t kCount>
Enum parse_word(const Words<Enum, kCount>& words, const std::string& word) {
  for (const auto& [value, spelling] : words) {
    if (spelling == word) return value;
  }
  fail(Fault::kDamaged, "{} is no kind or scope", quote(word));
}

template <typename Enum, size_t kCount>
std::string_view word_for(const Words<Enum, kCount>& words, Enum wanted) {
  for (const auto& [value, spelling] : words) {
    if (value == wanted) return spelling;
  }
  fail(Fault::kInvalid, "a live state's scope cannot be stored");
}

}  // namespace

Json dims_to_json(const Dims& dims) { return std::vector<int64_t>(dims.begin(), dims.end()); }

Dims dims_from_json(const Json& json) {
  Dims dims;
  for (const Json& number : json.get_ref<const Json::array_t&>()) dims.push_back(json_int(number));
  return dims;
}

Json spec_to_json(const Spec& spec) {
  Json json = {{"kind", word_for(kKinds, spec.kind)}};
  if (spec.scope != Scope::kShared) json["scope"] = word_for(kScopes, spec.scope);
  if (!spec.type.empty()) json["type"] = spec.type;
  if (spec.kind == Kind::kTensor) {
    json["dtype"] = name_of(spec.dtype);
    if (spec.training_dtype) json["training_dtype"] = name_of(*spec.training_dtype);
    json["shape"] = dims_to_json(spec.shape);
  }
  return json;
}

Spec spec_from_json(const Json& json) {
  Spec spec;
  spec.kind = parse_word(kKinds, json.at("kind").get<std::string>());
  spec.scope = parse_word(kScopes, json.value("scope", "shared"));
  spec.type = json.value("type", "");
  if (spec.kind == Kind::kTensor) {
    spec.dtype = parse_dtype(json.at("dtype").get<std::string>());
    if (json.contains("training_dtype")) {
      spec.training_dtype = parse_dtype(json.at("training_dtype").get<std::string>());
      if (!is_float(spec.dtype) || !is_float(*spec.training_dtype)) {
        fail(Fault::kDamaged,
             "only a floating-point tensor can have been trained in another dtype");
      }
    }
    spec.shape = dims_from_json(json.at("shape"));
    check_shape(spec.shape);
  }
  return spec;
}

}  // namespace shardkeep
