#include "formats/megatron/order.h"

#include "guide/guide.h"

namespace shardkeep::megatron {
namespace {

// A name's parts that are numbers, and its text before the first of them.
struct NumberedName {
  std::string stack;
  std::vector<int64_t> numbers;

  explicit NumberedName(const std::string& name) {
    for (const std::string_view part : split_text(name, ".")) {
      const auto number = parse_digits(part);
      if (number && numbers.empty()) stack.assign(name.data(), part.data());
      if (number) numbers.push_back(*number);
    }
  }
};

}  // namespace

RegistrationOrder::RegistrationOrder(const std::vector<std::string>& names, bool is_complete)
    : is_complete_(is_complete) {
  std::vector<Layer> last_layers;                        // Of each stack.
  std::vector<std::pair<std::string, int64_t>> outside;  // With the stack before it, or -1.
  int64_t stack = -1;
  for (const std::string& name : names) {
    if (!ranks_.emplace(name, std::ssize(ranks_)).second) continue;
    const NumberedName parsed(name);
    if (parsed.numbers.empty()) {
      outside.emplace_back(name, stack);
      continue;
    }
    stack = stacks_.emplace(parsed.stack, std::ssize(stacks_)).first->second;
    last_layers.resize(stacks_.size());
    Layer& last = last_layers[static_cast<size_t>(stack)];
    last = std::max(last, {stack, parsed.numbers[0]});
  }
  for (const auto& [name, before] : outside)
    nearest_[name] = before < 0 ? Layer() : last_layers[static_cast<size_t>(before)];
}

RegistrationOrder RegistrationOrder::by_guide(const std::vector<std::string>& parameters) {
  const Guide guide(builtin_guide("megatron-order").value_or(GuideText()));
  std::multimap<const Rule*, std::string> by_rule;
  for (const std::string& name : parameters) {
    if (const Rule* rule = guide.layout_of(name)) by_rule.emplace(rule, name);
  }
  std::vector<std::string> names;
  for (auto& [rule, name] : by_rule) names.push_back(std::move(name));
  return {names, false};
}

RegistrationOrder::Position RegistrationOrder::position_of(const std::string& parameter) const {
  const NumberedName parsed(parameter);
  Position position{.is_numbered = !parsed.numbers.empty()};
  if (const auto rank = ranks_.find(parameter); rank != ranks_.end()) position.rank = rank->second;
  if (const auto layer = nearest_.find(parameter); layer != nearest_.end())
    position.layer = layer->second;
  if (const auto stack = stacks_.find(parsed.stack); position.is_numbered && stack != stacks_.end())
    position.layer = {stack->second, parsed.numbers[0]};
  if (parsed.numbers.size() > 1) position.expert = parsed.numbers[1];
  return position;
}

}  // namespace shardkeep::megatron
