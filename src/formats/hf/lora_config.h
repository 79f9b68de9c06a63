// What adapter_config.json says about the merging of a LoRA adapter.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace re2 {
class RE2;
}

namespace shardkeep::hf {

// Keys and modules are named as in the model without the adapter.
class LoraConfig {
 public:
  // Fails for another method than LoRA, and for any setting that a merge would not honour.
  explicit LoraConfig(std::string_view text);

  // `target` is a module, or the key of a parameter that is targeted as such.
  int64_t rank_of(const std::string& target) const;
  float scale_of(const std::string& target) const;
  bool targets_parameter(std::string_view key) const;
  // The copy of a module, trained in full, that holds `key`; empty if there is none.
  std::string_view saved_module_of(std::string_view key) const;
  // Older releases of PEFT also save a module whose name only ends with the letters of a given one.
  bool surely_saves(std::string_view module) const;
  // The rows of the module's weight that were trained; null if there are none.
  const std::vector<int64_t>* tokens_of(std::string_view module) const;
  // Fails if the adapter's initialization has changed the weights of its base.
  void check_base_is_unchanged() const;

  bool uses_dora() const { return uses_dora_; }
  bool has_lora_bias() const { return has_lora_bias_; }
  bool has_tokens() const { return !tokens_.empty(); }
  // PEFT overrides this for each layer whose type says otherwise.
  bool says_fan_in_fan_out() const { return says_fan_in_fan_out_; }
  bool ensures_ties() const { return ensures_ties_; }

 private:
  // A number with exceptions, of which the first that matches counts.
  struct Patterned {
    double usual = 0;
    std::vector<std::pair<std::shared_ptr<const re2::RE2>, double>> exceptions;

    double of(const std::string& target) const;
  };

  Patterned rank_;
  Patterned alpha_;
  bool is_stabilized_ = false;
  bool uses_dora_ = false;
  bool has_lora_bias_ = false;
  bool says_fan_in_fan_out_ = false;
  bool ensures_ties_ = false;
  std::string initialization_;
  std::vector<std::string> parameters_;
  std::vector<std::string> saved_modules_;
  // By the end of a module's name, which is empty for the input embedding.
  std::vector<std::pair<std::string, std::vector<int64_t>>> tokens_;
};

}  // namespace shardkeep::hf
