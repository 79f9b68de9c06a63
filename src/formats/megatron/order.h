// The order in which a model has registered its parameters. Megatron's buffers have its reverse.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace shardkeep::megatron {

class RegistrationOrder {
 public:
  // `names` must be in order within each layer. With `is_complete`, all others are frozen.
  RegistrationOrder(const std::vector<std::string>& names, bool is_complete);
  // What the built-in guide knows of these parameters in any of Megatron's own models.
  static RegistrationOrder by_guide(const std::vector<std::string>& parameters);

  // A stack of layers, and a layer's number in it. Later layers compare greater.
  using Layer = std::pair<int64_t, int64_t>;
  struct Position {
    // What is in no layer counts as a part of the nearest. Nothing if the stack is unknown.
    std::optional<Layer> layer;
    std::optional<int64_t> rank;    // Within the layer.
    std::optional<int64_t> expert;  // The name's second number.
    bool is_numbered = false;
  };
  Position position_of(const std::string& parameter) const;
  bool may_be_trained(const std::string& parameter) const {
    return !is_complete_ || ranks_.contains(parameter);
  }

 private:
  bool is_complete_;
  std::unordered_map<std::string, int64_t> ranks_;
  std::unordered_map<std::string, int64_t> stacks_;  // By the text before the number.
  std::unordered_map<std::string, Layer> nearest_;   // For the names that have no number.
};

}  // namespace shardkeep::megatron
