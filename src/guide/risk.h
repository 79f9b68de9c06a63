// Ways in which a result may be wrong or incomplete. Each is an error, unless it is allowed by
// name.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

// docs/program.md lists them.
enum class Risk : uint8_t {
  kBiases,
  kExtraRows,
  kMixedSaves,
  kNoGuide,
  kObjectsAsDicts,
  kOtherClass,
  kOtherGuide,
  kOtherModel,
  kPadding,
  kPartialModel,
  kRopeScaling,
  kSeveralShards,
  kUnscaledCast,
  kUntrainedWeights,
};

using Risks = std::set<Risk>;

// Fails, listing the names, if `name` is no risk's.
Risk parse_risk(std::string_view name);

enum class Caller : uint8_t { kProgram, kLibrary };

// The end of an error's message: when it is right to allow `risk`, and how.
std::string how_to_allow(Risk risk, Caller caller);

}  // namespace shardkeep
