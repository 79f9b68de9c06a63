// Finds where a guide can be applied, but is likely not what its writer meant.
#pragma once

#include "guide/guide.h"

namespace shardkeep {

// Of the rules that are not optional, those that match none of `parameters`, or only such as an
// earlier rule takes.
std::vector<std::string> find_idle_rules(const Guide& guide,
                                         const std::vector<std::string>& parameters);

// The same, for the rules without which values come out in the wrong places, with no other error.
// Those that `stored` has too are not the user's to correct.
std::vector<std::string> find_harmful_idle_rules(const Guide& guide, const Guide& stored,
                                                 const std::vector<std::string>& parameters);

// Where `given` puts the sections or the padding of a parameter elsewhere than `stored` has.
std::vector<std::string> find_contradictions(const Guide& given, const Guide& stored,
                                             const std::vector<std::string>& parameters);

}  // namespace shardkeep
