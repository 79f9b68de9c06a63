// A model with a head has the bare model's names behind a prefix, such as "bert.". An adapter may
// have been trained on the one, while the base's files are those of the other.
#pragma once

#include "formats/hf/adapters.h"

namespace shardkeep::hf {

// Gives the names in `base` the adapter's prefix if it then fits, and returns whether it did.
bool add_prefix_for(const Adapter& adapter, std::vector<Entry>& base);

// Takes a prefix off the names in `base` if there is just one without which the adapter fits.
// Returns the old names by the new ones.
std::map<std::string, std::string> remove_prefix_for(const Adapter& adapter,
                                                     std::vector<Entry>& base);

// Leaves the names that `names` lacks as they are.
void rename_all(std::vector<Entry>& entries, const std::map<std::string, std::string>& names);

}  // namespace shardkeep::hf
