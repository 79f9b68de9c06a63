// Applies the rules of a guide that are about whole tensors: drop, pad and tie.
#pragma once

#include "engine/derived.h"
#include "guide/guide.h"
#include "guide/warnings.h"

namespace shardkeep {

// Ends the name under which the copies of an averaged tensor are saved, stacked by rank.
constexpr std::string_view kByRankSuffix = "/@tp";

// Replaces each such stack by its average, under its plain name.
void average_saved_copies(std::vector<Entry>& entries, Deriver& deriver);

void drop(std::vector<Entry>& entries, const Guide& guide, GuideWarnings& warnings);
// Fails if a rule with `zeros` would drop a tensor that has another value. It reads those tensors.
void require_dropped_zeros(const std::vector<Entry>& entries, const Guide& guide, Deriver& deriver);

// Tensors that were translated from a naming for whole models should have no padding.
enum class Padding : uint8_t { kExpected, kUnexpected };

// Cuts the padding off, and makes each tie one tensor under both of its names.
void apply_pads_and_ties(std::vector<Entry>& entries, const Guide& guide, Deriver& deriver,
                         GuideWarnings& warnings, Padding padding = Padding::kExpected);

// The other names that tie rules give `owner`.
std::vector<std::string> aliases_of(const Guide& guide, std::string_view owner);
// Appends those other names, for each of `names`.
void add_aliases(const Guide& guide, std::vector<std::string>& names);

}  // namespace shardkeep
