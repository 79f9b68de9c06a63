// The numbers in a model's config, and the expressions over them that a guide may have.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

namespace shardkeep {

// True and false are 1 and 0.
using Sizes = std::map<std::string, int64_t, std::less<>>;

// Returns a JSON object's integers and booleans, with nested keys joined by ".".
Sizes sizes_in(std::string_view json, std::string_view origin);

// Megatron's `vocab_size` omits a tokenizer's added tokens, so padding does not start there.
inline void forget_megatrons_vocabulary(Sizes& sizes) { sizes.erase("vocab_size"); }

struct Evaluated {
  std::optional<int64_t> value;
  std::string lacking;  // If there is no value: the names that had none, as "a or b".
};

// For "has(PATTERN)" in an expression, the lookup is given this text and then the pattern.
constexpr std::string_view kHasCall = "has(";

using SizeLookup = std::function<Evaluated(const std::string& name)>;

// Evaluates integers and names with + - * / % ( ) == != not and or, as Python does. A name with no
// value acts as None. Fails on bad syntax, and on a division that leaves a remainder.
Evaluated evaluate(std::string_view expression, const SizeLookup& lookup);

}  // namespace shardkeep
