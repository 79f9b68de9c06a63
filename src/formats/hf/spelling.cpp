#include "formats/hf/spelling.h"

#include "base/json.h"
#include "guide/guide.h"

namespace shardkeep::hf {
namespace {

constexpr const char* kPaddleRope = "rope_scaling_type";
constexpr const char* kPaddleRopeFactor = "rope_scaling_factor";

bool is_declared(const std::string& guide, const std::string& trait) {
  const auto text = builtin_guide(guide);
  return text && Guide(*text).declares(trait);
}

// Whether PaddleNLP's class for this model has `trait`, as the model's built-in guide declares.
bool has_paddle_trait(const Config& config, const std::string& trait) {
  return is_declared("paddle-" + config.model_type(), "paddle_" + trait);
}

constexpr const char* kRope = "rope_parameters";
constexpr const char* kRopeBase = "rope_theta";

OrderedJson older_keys_of_rope(OrderedJson rope) {
  OrderedJson keys = OrderedJson::object();
  if (!rope.contains(kRopeBase)) return keys;
  for (const char* own : {kRopeBase, "partial_rotary_factor"}) {
    if (rope.contains(own)) keys[own] = rope[own];
    rope.erase(own);
  }
  if (!rope.empty() && rope != OrderedJson{{"rope_type", "default"}})
    keys["rope_scaling"] = std::move(rope);
  return keys;
}

// Version 4 has only a base for the sliding layers, and only for some models.
OrderedJson older_keys_of_ropes(const OrderedJson& ropes, const OrderedJson& model_type) {
  if (!model_type.is_string() ||
      !is_declared("transformers-" + model_type.get<std::string>(), "has_local_rope_base"))
    return OrderedJson::object();
  OrderedJson keys = older_keys_of_rope(ropes.value("full_attention", OrderedJson()));
  const OrderedJson local = older_keys_of_rope(ropes.value("sliding_attention", OrderedJson()));
  if (local.size() > 1) return OrderedJson::object();
  if (!local.empty()) keys["rope_local_base_freq"] = local[kRopeBase];
  return keys;
}

// The keys to add to a config, and to the configs of its parts.
OrderedJson older_rope_keys(const OrderedJson& config) {
  OrderedJson keys = OrderedJson::object();
  for (const auto& [key, value] : config.items()) {
    if (!value.is_object()) continue;
    if (key != kRope) {
      if (OrderedJson inner = older_rope_keys(value); !inner.empty()) keys[key] = std::move(inner);
    } else if (value.contains(kRopeBase)) {
      keys.update(older_keys_of_rope(value));
    } else {
      keys.update(older_keys_of_ropes(value, config.value("model_type", OrderedJson())));
    }
  }
  return keys;
}

bool has_only_rope_by_layer(const OrderedJson& config) {
  if (!config.is_object()) return false;
  const OrderedJson rope = config.value(kRope, OrderedJson());
  if (rope.is_object() && !rope.empty() && !rope.contains(kRopeBase))
    return !config.contains(kRopeBase) && !config.contains("global_rope_theta");
  return std::ranges::any_of(config, has_only_rope_by_layer);
}

}  // namespace

void add_older_rope_keys(Config& config) {
  if (const auto json = json_object_in(config.text()))
    config.add_keys(dump_json(older_rope_keys(*json)));
}

bool lacks_older_rope_keys(const Config& config) {
  return has_only_rope_by_layer(json_object_in(config.text()).value_or(OrderedJson()));
}

void spell_for_paddle(Config& config, const Conversion& conversion) {
  auto json = json_object_in(config.text());
  if (!json) return;
  if (json->contains("model_type")) json->emplace("tie_word_embeddings", false);
  OrderedJson rope = json->value("rope_parameters", json->value("rope_scaling", OrderedJson()));
  if (rope.contains("rope_theta")) (*json)["rope_theta"] = rope["rope_theta"];
  const OrderedJson type = rope.is_object()
                               ? rope.value("rope_type", rope.value("type", OrderedJson("default")))
                               : "default";
  if (type != "default") ((*json)["rope_scaling"] = rope)["rope_type"] = type;
  const bool is_linear = type == "linear" && rope.contains("factor") &&
                         has_paddle_trait(config, "scales_rope_linearly");
  if (is_linear) json->update({{kPaddleRope, type}, {kPaddleRopeFactor, rope["factor"]}});
  config.edit([&](OrderedJson& own) { own = *json; });
  if (has_paddle_trait(config, "ignores_biases") &&
      (json->value("attention_bias", OrderedJson()) == true ||
       json->value("mlp_bias", OrderedJson()) == true)) {
    conversion.require_allowed(
        Risk::kBiases,
        fmt::format("the config gives its linear layers biases, which PaddleNLP's {} leaves out",
                    quote(config.model_type())));
  }
  if (type == "default" || is_linear ||
      (type.is_string() && has_paddle_trait(config, "reads_rope_type_" + type.get<std::string>())))
    return;
  conversion.require_allowed(
      Risk::kRopeScaling,
      fmt::format("the config has the RoPE scaling {}, which PaddleNLP's {} is not known to apply",
                  dump_json(type), quote(config.model_type())));
}

void spell_for_transformers(Config& config, const Conversion& conversion) {
  const auto json = json_object_in(config.text());
  const OrderedJson type = json ? json->value(kPaddleRope, OrderedJson()) : OrderedJson();
  if (!json || type.is_null() || json->value("rope_scaling", OrderedJson()).is_object()) return;
  if (type != "linear" || !has_paddle_trait(config, "scales_rope_linearly")) {
    return conversion.require_allowed(
        Risk::kRopeScaling, fmt::format("the config's {} is {}, which transformers does not apply",
                                        kPaddleRope, dump_json(type)));
  }
  const OrderedJson factor = json->value(kPaddleRopeFactor, OrderedJson(1.0));
  config.edit(
      [&](OrderedJson& own) { own["rope_scaling"] = {{"rope_type", type}, {"factor", factor}}; });
}

}  // namespace shardkeep::hf
