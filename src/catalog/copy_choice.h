// Chooses the copy that stands for a tensor or value whose copies differed among ranks.
#pragma once

#include "catalog/checkpoint.h"

namespace shardkeep {

// Globs for stored names, each with the number of a copy. The first that matches a name counts.
using CopyChoices = std::vector<std::pair<std::string, int>>;

// The copies that are chosen are then read without a comparison with the others. Fails if a
// tensor has no copy of the number that is chosen for it.
void choose_copies(Checkpoint& checkpoint, const CopyChoices& choices);

// Gives each entry that has `copies` the one that `pick` returns, if any, with the padding dropped
// and the average taken as before. `pick` is called once for names that are stored as one.
void replace_copies(Checkpoint& checkpoint,
                    const std::function<std::optional<Item>(const Entry&)>& pick);

// Whether all of the entry's copies can be listed or written just as they are stored.
bool keeps_copies(const Entry& entry);

}  // namespace shardkeep
