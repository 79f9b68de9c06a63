#include "formats/hf/quantization.h"

#include "base/json.h"
#include "catalog/quantization.h"

namespace shardkeep::hf {
namespace {

constexpr const char* kQuantizationKey = "quantization_config";
// A model with several parts may have the key in that of its text.
constexpr const char* kTextPartKey = "text_config";

}  // namespace

std::string quantization_in(const std::string& config) {
  if (config.find(kQuantizationKey) == std::string::npos) return "";
  const OrderedJson json = json_object_in(config).value_or(OrderedJson::object());
  for (const OrderedJson& part : {json, json.value(kTextPartKey, OrderedJson())}) {
    if (part.contains(kQuantizationKey) && part[kQuantizationKey].is_object())
      return dump_json(part[kQuantizationKey]);
  }
  return "";
}

std::string without_stale_quantization(std::string config, const Checkpoint& source) {
  const std::string quantization = quantization_in(config);
  if (quantization.empty()) return config;
  // A model that was loaded as floats, and then saved, still has the config that it came with.
  const auto is_of_floats = [&] {
    return std::ranges::none_of(source.catalog.entries(),
                                [](const Entry& entry) {
                                  return is_8_bit_float(entry.spec()) &&
                                         top_level_key(entry.name) == "model";
                                }) &&
           quantized_weights(source).empty();
  };
  if (!source.is_dequantized && !(is_known_method(quantization) && is_of_floats())) return config;
  OrderedJson json = parse_json<OrderedJson>(config);
  json.erase(kQuantizationKey);
  if (json.contains(kTextPartKey) && json[kTextPartKey].is_object())
    json[kTextPartKey].erase(kQuantizationKey);
  return dump_json(json, 2) + "\n";
}

}  // namespace shardkeep::hf
