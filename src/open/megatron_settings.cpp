#include "open/megatron_settings.h"

#include "base/json.h"
#include "open/megatron_names.h"

namespace shardkeep {
namespace {

// The config's settings under one key each, with the values that leaving one out stands for.
Json effective_settings(const Json& config, int64_t longest) {
  Json settings = {{"partial_rotary_factor", 1},
                   {"routed_scaling_factor", 1},
                   {"softmax_scale", "the usual one"},
                   {"sliding_window", longest},
                   {"beta_fast", 32},
                   {"beta_slow", 1},
                   {"mscale", 1},
                   {"mscale_all_dim", 0},
                   {"truncate", true}};
  for (const Json& part :
       {config, config.value("rope_scaling", Json()), config.value("rope_parameters", Json())}) {
    for (const auto& [key, value] : part.items()) {
      if (!value.is_null()) settings[key] = value;
    }
  }
  for (const auto& [key, older] : {std::pair("hidden_act", "activation_function"),
                                   {"rms_norm_eps", "layer_norm_epsilon"},
                                   {"rope_type", "type"}}) {
    if (!settings.contains(key) && settings.contains(older)) settings[key] = settings[older];
  }
  settings.emplace("rope_type", "default");
  if (settings.value("hidden_act", "") == "swish") settings["hidden_act"] = "silu";
  if (settings.value("hidden_act", "").starts_with("gelu")) settings["hidden_act"] = "gelu";
  if (!settings.value("use_sliding_window", true) || settings["sliding_window"] > longest)
    settings["sliding_window"] = longest;
  return settings;
}

bool are_alike(const Json& one, const Json& other) {
  if (!one.is_number() || !other.is_number()) return one == other;
  return std::abs(one.get<double>() - other.get<double>()) <= 1e-6 * std::abs(one.get<double>());
}

void check_same_size(const Checkpoint& checkpoint, const std::string& name, const Sizes& stored,
                     const Sizes& sizes) {
  const auto saved = stored.find(name);
  const auto own = sizes.find(name);
  if (saved == stored.end() || own == sizes.end() || saved->second == own->second) return;
  fail(Fault::kInvalid, "{} was saved with {}={}, but the Megatron model has {}",
       quote(checkpoint.path), name, saved->second, own->second);
}

}  // namespace

std::optional<std::string> differing_setting(const std::string& record, const std::string& config) {
  return interpreting("the config", [&]() -> std::optional<std::string> {
    const Json own = parse_json(record);
    const Json said =
        effective_settings(parse_json(config), own.value("max_sequence_length", INT64_MAX));
    for (const Json& pair : own.value("in_transformers", Json::array())) {
      const std::string key = pair.at(0);
      if (!said.contains(key) || are_alike(pair.at(1), said[key])) continue;
      return printable(fmt::format("{} is {}, but the config has {}", key, dump_json(pair.at(1)),
                                   dump_json(said[key])));
    }
    return std::nullopt;
  });
}

void check_same_meaning(const Checkpoint& checkpoint, const Sizes& sizes) {
  const auto record = megatron_record(checkpoint);
  const Sizes stored = record ? sizes_in(*record, checkpoint.path) : checkpoint.sizes;
  for (const char* name : {"num_attention_heads", "num_key_value_heads", "qk_nope_head_dim",
                           "rotary_interleaved", "layernorm_zero_centered_gamma"})
    check_same_size(checkpoint, name, stored, sizes);
}

void check_same_heads(const Checkpoint& checkpoint, const Sizes& configured, const Sizes& sizes) {
  for (const auto& [name, value] : configured) {
    if (name.find("head") != std::string::npos)
      check_same_size(checkpoint, name, configured, sizes);
  }
}

}  // namespace shardkeep
