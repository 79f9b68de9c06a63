#include "guide/review.h"

#include "guide/cuts.h"

namespace shardkeep {
namespace {

// Returns the earlier rule that hides `rule`. Returns null if `rule` is reached, or if a given
// guide overrules it.
const Rule* shadow_of(const Guide& guide, const Rule& rule,
                      const std::vector<std::string>& parameters) {
  if (rule.verb > Verb::kAverage || rule.is_default) return nullptr;
  const Rule* winner = nullptr;
  for (const std::string& parameter : parameters) {
    const auto matches = [&](const Pattern& pattern) { return !!pattern.match(parameter); };
    if (std::ranges::none_of(rule.left, matches)) continue;
    winner = guide.layout_of(parameter);
    if (winner == &rule) return nullptr;
  }
  const auto origin = [](const Rule& r) { return r.where.substr(r.where.find(" of ")); };
  if (winner == nullptr || winner->verb == Verb::kRefuse || origin(*winner) != origin(rule))
    return nullptr;
  return winner;
}

// The proportions of the sections that lie end to end in the whole; none if there is only one.
Dims stacking_of(const Rule* rule) {
  Dims parts = rule->sections.empty() && !rule->interleaved ? rule->heads : rule->sections;
  const int64_t common = gcd_of(parts);
  for (int64_t& part : parts) part /= common;
  return parts.size() > 1 ? parts : Dims();
}

bool stack_differently(const Rule* a, const Rule* b) {
  const auto is_comparable = [](const Rule* rule) {
    return rule != nullptr && rule->verb == Verb::kSplit && !rule->is_default &&
           rule->ranges.empty() && rule->lacking.empty();
  };
  return is_comparable(a) && is_comparable(b) && stacking_of(a) != stacking_of(b);
}

void add_if_idle(std::vector<std::string>& found, const Guide& guide, const Rule& rule,
                 const std::vector<std::string>& parameters) {
  const auto is_used = [&](const Pattern& pattern) {
    return std::ranges::any_of(parameters, [&](const auto& name) { return !!pattern.match(name); });
  };
  if (rule.is_optional || std::ranges::any_of(rule.right, is_used)) return;
  for (const Pattern& pattern : rule.left) {
    if (is_used(pattern)) continue;
    found.push_back(fmt::format("{}: {} matches no parameter", rule.where, quote(pattern.text())));
  }
  if (const Rule* winner = shadow_of(guide, rule, parameters)) {
    found.push_back(
        fmt::format("{} is never reached, as {} comes first", rule.describe(), winner->describe()));
  }
}

// Whether the tensors that `rule` was meant for would come out wrong without it, with no error.
bool is_needed(const Guide& guide, const Rule& rule, const std::vector<std::string>& parameters) {
  if (rule.verb > Verb::kAverage)
    return rule.verb == Verb::kPad || rule.transpose || rule.groups > 1 || rule.interleaved ||
           !rule.rotary.empty();
  // A replicate rule in its place compares the copies.
  if (const Rule* winner = shadow_of(guide, rule, parameters))
    return winner->verb != Verb::kReplicate;
  if (!stacking_of(&rule).empty() || !rule.ranges.empty() || !rule.view.empty()) return true;
  return std::ranges::any_of(guide.rules(), [&](const Rule& other) {
    // A format's default joins no identical shards.
    return other.verb == Verb::kSplit && !(other.is_default && rule.verb == Verb::kReplicate) &&
           std::ranges::any_of(other.left, [](const Pattern& p) { return p.text() == "*"; });
  });
}

}  // namespace

std::vector<std::string> find_idle_rules(const Guide& guide,
                                         const std::vector<std::string>& parameters) {
  std::vector<std::string> found;
  for (const Rule& rule : guide.rules()) add_if_idle(found, guide, rule, parameters);
  return found;
}

std::vector<std::string> find_harmful_idle_rules(const Guide& guide, const Guide& stored,
                                                 const std::vector<std::string>& parameters) {
  std::vector<std::string> found;
  for (const Rule& rule : guide.rules()) {
    if (rule.is_optional || std::ranges::count(stored.rules(), rule.text, &Rule::text) > 0)
      continue;
    if (is_needed(guide, rule, parameters)) add_if_idle(found, guide, rule, parameters);
  }
  return found;
}

std::vector<std::string> find_contradictions(const Guide& given, const Guide& stored,
                                             const std::vector<std::string>& parameters) {
  std::map<std::pair<const Rule*, const Rule*>, std::vector<std::string>> clashes;
  for (const std::string& name : parameters) {
    const std::pair layouts(given.layout_of(name), stored.layout_of(name));
    if (stack_differently(layouts.first, layouts.second)) clashes[layouts].push_back(name);
    const std::pair pads(given.find({Verb::kPad}, name).rule, stored.find({Verb::kPad}, name).rule);
    if (pads.first != nullptr && pads.second != nullptr && pads.first->size && pads.second->size &&
        pads.first->size != pads.second->size) {
      clashes[pads].push_back(name);
    }
  }
  std::vector<std::string> found;
  found.reserve(clashes.size());
  for (const auto& [rules, names] : clashes) {
    found.push_back(fmt::format(
        "for {}, the guide has {}, but it was saved by {}, so values would be out of place or lost",
        quote_some(names), rules.first->describe(), rules.second->describe()));
  }
  return found;
}

}  // namespace shardkeep
