// Finds where a guide can be applied, but is likely not what its writer meant.
#pragma once

#include "guide/guide.h"

namespace shardkeep {

// Finds the rules that are not optional, and match none of `parameters` or only those that an
// earlier rule takes.
std::vector<std::string> find_idle_rules(const Guide& guide,
                                         const std::vector<std::string>& parameters);

// The same, but only the rules without which values would silently end up in the wrong places.
// Rules that `stored` has too are skipped, because the user cannot correct them.
std::vector<std::string> find_harmful_idle_rules(const Guide& guide, const Guide& stored,
                                                 const std::vector<std::string>& parameters);

// Finds where `given` puts the sections or the padding of a parameter elsewhere than `stored` has.
std::vector<std::string> find_contradictions(const Guide& given, const Guide& stored,
                                             const std::vector<std::string>& parameters);

}  // namespace shardkeep
