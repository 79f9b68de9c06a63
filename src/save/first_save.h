// The check, at a job's first save, that what ranks give under one name is meant to be one thing.
#pragma once

#include "save/copy_check.h"

namespace shardkeep {

// Collective. `ids` are the positions in the index, ascending, of names whose copies differ. Fails,
// with the name, the ranks and the fix, if they differ by more than rounding in training explains.
void refuse_plain_differences(Group& group, const BoundPlan& bound, const State& state,
                              std::span<const uint32_t> ids, const Phase& phase);

// Notes names that this process has restored from copies that differ, or has saved as such. They
// may then differ at the first save of any later job too.
void note_known_differences(std::span<const std::string> names);
bool is_known_difference(std::string_view name);

}  // namespace shardkeep
