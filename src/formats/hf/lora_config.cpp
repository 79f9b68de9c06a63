#include "formats/hf/lora_config.h"

#include <re2/re2.h>

#include <cmath>

#include "base/json.h"

namespace shardkeep::hf {
namespace {

// The settings that a merge honours, that the adapter's tensors show, or that only training reads.
constexpr std::string_view kKnownSettings =
    " alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config"
    " ensure_weight_tying eva_config exclude_modules fan_in_fan_out inference_mode"
    " init_lora_weights layers_pattern layers_to_transform loftq_config lora_alpha lora_bias"
    " lora_dropout lora_ga_config megatron_core merge_weights modules_to_save modules_to_tie"
    " peft_type peft_version qalora_group_size r rank_pattern revision runtime_config"
    " target_modules target_modules_to_tie target_parameters task_type trainable_token_indices"
    " use_dora use_rslora ";

// Other settings, with the reason why they stop a merge.
constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kUnmergeable = {{
    {"alora_invocation_tokens", "an aLoRA adapter acts only after certain tokens"},
    {"arrow_config", "Arrow chooses among adapters for each token"},
    {"layer_replication", "the adapted model has more layers than its base"},
    {"use_qalora", "QA-LoRA pools the inputs of quantized layers"},
}};

// The initializations that leave the base's weights alone.
constexpr std::array<std::string_view, 6> kHarmlessStarts = {"",     "eva",  "gaussian",
                                                             "mica", "nora", "orthogonal"};

// A variant of LoRA is off while its setting is null, false or empty.
void check_settings(const OrderedJson& json) {
  const OrderedJson method = json.value("peft_type", OrderedJson());
  if (method != "LORA") {
    fail(Fault::kInvalid,
         "the adapter's peft_type is {}, and only LoRA and DoRA can be merged. Use PEFT's own "
         "merge_and_unload for it",
         dump_json(method));
  }
  for (const auto& [key, value] : json.items()) {
    if (value.empty() || value == false ||
        kKnownSettings.find(" " + key + " ") != std::string::npos)
      continue;
    const std::string_view name = key;
    const auto* known = std::ranges::find_if(kUnmergeable, [&](auto s) { return s.first == name; });
    fail(Fault::kInvalid, "the adapter cannot be merged, as its config sets {}: {}", quote(key),
         known != kUnmergeable.end() ? known->second
                                     : "Shardkeep does not know what that does to the weights");
  }
}

template <typename T>
T lora_setting(const OrderedJson& json, const char* key, const T& usual = {}) {
  const auto found = json.find(key);
  return found == json.end() || found->is_null() ? usual : found->get<T>();
}

// PEFT matches a pattern against the whole name, or against all that follows one of its dots.
std::shared_ptr<const RE2> lora_pattern(const std::string& pattern, const char* setting) {
  auto regex = std::make_shared<const RE2>(fmt::format(R"((?:.*\.)?(?:{}))", pattern), RE2::Quiet);
  if (regex->ok()) return regex;
  fail(Fault::kInvalid,
       "the adapter's {} has {}, which is no regular expression that RE2 takes ({}). Name the "
       "modules there instead",
       setting, quote(pattern), printable(regex->error()));
}

bool ends_with_words(std::string_view name, const std::string& words) {
  return name == words || name.ends_with("." + words);
}

}  // namespace

LoraConfig::LoraConfig(std::string_view text) {
  const std::optional<OrderedJson> json = json_object_in(text);
  if (!json) fail(Fault::kInvalid, "the adapter's config is no JSON object");
  check_settings(*json);
  const auto patterned = [&](const char* usual, const char* setting) {
    Patterned number{lora_setting<double>(*json, usual, 8)};
    const auto patterns = lora_setting<OrderedJson>(*json, setting);
    for (const auto& [pattern, value] : patterns.items())
      number.exceptions.emplace_back(lora_pattern(pattern, setting), value.get<double>());
    return number;
  };
  try {
    rank_ = patterned("r", "rank_pattern");
    alpha_ = patterned("lora_alpha", "alpha_pattern");
    is_stabilized_ = lora_setting<bool>(*json, "use_rslora");
    uses_dora_ = lora_setting<bool>(*json, "use_dora");
    has_lora_bias_ = lora_setting<bool>(*json, "lora_bias");
    says_fan_in_fan_out_ = lora_setting<bool>(*json, "fan_in_fan_out");
    ensures_ties_ = lora_setting<bool>(*json, "ensure_weight_tying");
    parameters_ = lora_setting<std::vector<std::string>>(*json, "target_parameters");
    saved_modules_ = lora_setting<std::vector<std::string>>(*json, "modules_to_save");
    if (const auto start = lora_setting<OrderedJson>(*json, "init_lora_weights"); start.is_string())
      initialization_ = start.get<std::string>();
    const auto tokens = lora_setting<OrderedJson>(*json, "trainable_token_indices");
    if (tokens.is_array() && !tokens.empty()) {
      tokens_.emplace_back("", tokens.get<std::vector<int64_t>>());
    } else {
      for (const auto& [module, rows] : tokens.items())
        tokens_.emplace_back(module, rows.get<std::vector<int64_t>>());
    }
  } catch (const Json::exception& error) {
    fail(Fault::kInvalid, "the adapter's config has a setting of the wrong type: {}",
         printable(error.what()));
  }
}

double LoraConfig::Patterned::of(const std::string& target) const {
  for (const auto& [regex, number] : exceptions) {
    if (RE2::FullMatch(target, *regex)) return number;
  }
  return usual;
}

int64_t LoraConfig::rank_of(const std::string& target) const {
  const double rank = rank_.of(target);
  if (!(rank >= 1 && rank <= INT32_MAX) || rank != std::floor(rank))
    fail(Fault::kInvalid, "the adapter's config gives {} the rank {}", quote(target), rank);
  return static_cast<int64_t>(rank);
}

float LoraConfig::scale_of(const std::string& target) const {
  const double rank = rank_.of(target);
  return static_cast<float>(alpha_.of(target) / (is_stabilized_ ? std::sqrt(rank) : rank));
}

bool LoraConfig::targets_parameter(std::string_view key) const {
  return std::ranges::any_of(parameters_, std::bind_front(ends_with_words, key));
}

std::string_view LoraConfig::saved_module_of(std::string_view key) const {
  for (size_t dot = key.find('.'); dot != std::string::npos; dot = key.find('.', dot + 1)) {
    const std::string_view module = key.substr(0, dot);
    const auto ends = [&](const std::string& end) { return module.ends_with(end); };
    if (std::ranges::any_of(saved_modules_, ends)) return module;
  }
  return {};
}

bool LoraConfig::surely_saves(std::string_view module) const {
  return std::ranges::any_of(saved_modules_, std::bind_front(ends_with_words, module));
}

const std::vector<int64_t>* LoraConfig::tokens_of(std::string_view module) const {
  for (const auto& [end, rows] : tokens_) {
    if (module.ends_with(end)) return &rows;
  }
  return nullptr;
}

void LoraConfig::check_base_is_unchanged() const {
  if (std::ranges::count(kHarmlessStarts, initialization_) > 0) return;
  fail(Fault::kInvalid,
       "the adapter was initialized by {}, which changes the weights of the base, so it cannot be "
       "merged into the original ones. If the base that you give is the changed one, set "
       "init_lora_weights to true in the adapter's config",
       quote(initialization_));
}

}  // namespace shardkeep::hf
