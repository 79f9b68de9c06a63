// Lets a step share a file of frozen tensors with an earlier step, by a hard link.
#pragma once

#include "run/persist.h"

namespace shardkeep {

// For one rank's files of `target`. It links to a committed file of the run that has the same
// content, which it compares in full unless this job has linked to that file before. It never
// links to the copy of the step that will stay beside this one, so the run has two independent
// copies whenever it has two steps. The arguments must outlive the result.
native::Linker linker_for(Store& store, const SaveAttempt& target, const Retention& retention,
                          bool rescued, const IoOptions& io);

}  // namespace shardkeep
