// The warnings and omissions that result from applying a guide.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "guide/risk.h"

namespace shardkeep {

struct LeftOut {
  std::string name;
  std::string why;     // A clause that follows "because". Names with one cause share it.
  bool is_gap = true;  // False if nobody asked for it, so that it is not missed.
  std::vector<std::string> suggestions;  // Lines for a guide.
};

struct GuideWarnings {
  std::vector<LeftOut> left_out;
  std::vector<std::string> warnings;
  // Messages that stop a conversion. They do not stop a load, which checks the shapes of its state.
  std::vector<std::pair<Risk, std::string>> doubts;
};

}  // namespace shardkeep
