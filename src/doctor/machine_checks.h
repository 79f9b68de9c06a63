// The checks of this machine's memory and of this process's limits.
#pragma once

#include "doctor/finding.h"

namespace shardkeep::doctor {

// `ranks` is the size of the job. Returns whether a slot can be made in shared memory.
bool check_machine(const std::string& shared_memory, int ranks, const Note& note);

}  // namespace shardkeep::doctor
