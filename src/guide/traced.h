// Applies a guide that was traced from a framework's own conversions, and not written as rules. It
// is a list of views in JSON, which docs/format.md describes.
#pragma once

#include "engine/derived.h"

namespace shardkeep {

struct TracedEntry {
  Entry entry;
  std::vector<size_t> inputs;  // The positions in the catalog of what it is made of.
};

// Returns what the views make of the catalog's tensors. `prefix` goes before each of their names.
// A view is skipped if none of its inputs is there, and is an error if only some are.
std::vector<TracedEntry> apply_views(const Catalog& catalog, std::string_view prefix,
                                     std::string_view views, Deriver& deriver);

// Returns all of the catalog, with those results in the place of their inputs.
std::vector<TracedEntry> translate_by_views(const Catalog& catalog, std::string_view prefix,
                                            std::string_view views, Deriver& deriver);

// How many tensors the views give if all of their inputs are there. Apply them first.
int64_t count_views(std::string_view views);

// The entries alone, with their ties.
std::vector<Entry> entries_of(std::vector<TracedEntry> traced);

}  // namespace shardkeep
