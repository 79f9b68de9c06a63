#include "formats/hf/spelling.h"

#include "base/json.h"
#include "guide/guide.h"

namespace shardkeep::hf {
namespace {

constexpr const char* kPaddleRope = "rope_scaling_type";
constexpr const char* kPaddleRopeFactor = "rope_scaling_factor";

// What PaddleNLP's class for a model makes of its config. The model's built-in guide says so.
struct PaddleTraits {
  bool scales_rope_linearly = false;
  bool ignores_biases = false;
};

PaddleTraits paddle_traits_of(const Config& config) {
  const auto text = builtin_guide("paddle-" + config.model_type());
  if (!text) return {};
  const Guide guide(*text);
  return {guide.declares("paddle_scales_rope_linearly"), guide.declares("paddle_ignores_biases")};
}

}  // namespace

std::string spell_for_paddle(Config& config) {
  auto json = json_object_in(config.text());
  if (!json) return "";
  const PaddleTraits traits = paddle_traits_of(config);
  if (json->contains("model_type")) json->emplace("tie_word_embeddings", false);
  OrderedJson rope = json->value("rope_parameters", json->value("rope_scaling", OrderedJson()));
  if (rope.contains("rope_theta")) (*json)["rope_theta"] = rope["rope_theta"];
  const OrderedJson type = rope.is_object()
                               ? rope.value("rope_type", rope.value("type", OrderedJson("default")))
                               : "default";
  if (type != "default") (*json)["rope_scaling"] = rope;
  const bool is_linear = type == "linear" && rope.contains("factor") && traits.scales_rope_linearly;
  if (is_linear) json->update({{kPaddleRope, type}, {kPaddleRopeFactor, rope["factor"]}});
  config.set_text(json->dump(2) + "\n");
  if (traits.ignores_biases && (json->value("attention_bias", OrderedJson()) == true ||
                                json->value("mlp_bias", OrderedJson()) == true)) {
    return fmt::format("the config gives its linear layers biases, which PaddleNLP's {} leaves out",
                       quote(config.model_type()));
  }
  if (type == "default" || is_linear) return "";
  return "the config scales its rotary embeddings; check that the Paddle model does too";
}

std::string spell_for_transformers(Config& config) {
  auto json = json_object_in(config.text());
  const OrderedJson type = json ? json->value(kPaddleRope, OrderedJson()) : OrderedJson();
  if (!json || type.is_null() || json->value("rope_scaling", OrderedJson()).is_object()) return "";
  if (type != "linear" || !paddle_traits_of(config).scales_rope_linearly) {
    return fmt::format("the config's {} is {}, which transformers does not apply", kPaddleRope,
                       printable(type.dump()));
  }
  (*json)["rope_scaling"] = {{"rope_type", type},
                             {"factor", json->value(kPaddleRopeFactor, OrderedJson(1.0))}};
  config.set_text(json->dump(2) + "\n");
  return "";
}

}  // namespace shardkeep::hf
