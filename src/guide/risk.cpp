#include "guide/risk.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {
namespace {

struct RiskWords {
  std::string_view name;
  std::string_view condition;
};

// In the order of the enumeration.
constexpr std::array<RiskWords, 14> kRiskWords = {{
    {"biases", "the class that will load the output has them"},
    {"extra-rows", "those rows are never used"},
    {"mixed-saves", "the files do belong together"},
    {"no-guide", "the weights are wanted just as they are stored"},
    {"objects-as-dicts", "a dict of its attributes will do"},
    {"other-class", "the class that will load the output takes these weights"},
    {"other-guide", "the model has changed so, or the stored guide is wrong"},
    {"other-model", "the two models compute alike with the same weights, or are meant to differ"},
    {"padding", "there is none, or the output should keep it"},
    {"partial-model", "nothing is missing, or a part of the model is what you want"},
    {"rope-scaling", "the class that will load the output applies it"},
    {"several-shards", "the job will run on several cards"},
    {"unscaled-cast", "they have no scales, or the output's reader applies those"},
    {"untrained-weights", "they are buffers, or the job loads them itself"},
}};

}  // namespace

Risk parse_risk(std::string_view name) {
  const auto* found = std::ranges::find(kRiskWords, name, &RiskWords::name);
  if (found == kRiskWords.end()) {
    std::vector<std::string> names(kRiskWords.size());
    std::ranges::transform(kRiskWords, names.begin(), &RiskWords::name);
    fail(Fault::kInvalid, "{} is nothing that can be allowed; there are {}", quote(name),
         quote_some(names, names.size()));
  }
  return static_cast<Risk>(found - kRiskWords.begin());
}

std::string how_to_allow(Risk risk, Caller caller) {
  const auto& [name, condition] = kRiskWords.at(static_cast<size_t>(risk));
  if (caller == Caller::kProgram) return fmt::format("If {}, pass --allow {}", condition, name);
  return fmt::format("If {0}, give a guide with the line 'allow {1}', as sk.Guide().allow('{1}')",
                     condition, name);
}

}  // namespace shardkeep
