// What applying a guide has to say, beside its result.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "guide/risk.h"

namespace shardkeep {

struct LeftOut {
  std::string name;
  std::string why;     // To follow "because". Names that share a cause share the text.
  bool is_gap = true;  // Otherwise nobody asked for it.
  std::vector<std::string> suggestions;  // Lines for a guide.
};

struct GuideWarnings {
  std::vector<LeftOut> left_out;
  std::vector<std::string> warnings;
  // Texts that stop a conversion. A load has the shapes of its state to check against.
  std::vector<std::pair<Risk, std::string>> doubts;
};

}  // namespace shardkeep
