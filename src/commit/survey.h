// Which steps are committed and complete in node-local folders, when all of those are taken
// together.
#pragma once

#include "comm/collectives.h"
#include "run/generation.h"
#include "run/persist.h"

namespace shardkeep {

// The attempt that counts at one step. It is committed if any folder has its manifest, or if the
// run admits it and every rank has a receipt in some folder.
struct StepState {
  int64_t step = 0;
  native::Attempt attempt;
  std::vector<int> seen_by;                  // The ranks that see its manifest.
  std::optional<native::Manifest> receipts;  // If no rank does: its receipts, joined.
  std::vector<int> lacking;                  // The ranks of its job whose files no folder has.
  bool superseded = false;
  bool is_known_to_all = false;  // Every folder has its manifest, and its mark if it is superseded.
};

struct Survey {
  std::vector<StepState> step_states;  // By rising step.
  // The attempts that the run admits, and of which only some ranks have receipts here.
  std::vector<native::Attempt> undecided;
};

// Folders by step.
using StepFolders = std::map<int64_t, std::string>;

StepFolders step_folders(Store& store, const std::string& run);

// These are collective.

// `list` is called on the ranks that `look`, at least one for each folder.
Survey survey_steps(Store& store, bool look, const std::function<StepFolders()>& list,
                    const Generation& generation, Group& group, const Phase& phase);

// `folder` is this rank's for the step.
native::Manifest manifest_of(const StepState& step_state, Store& store, const std::string& folder,
                             Group& group, const Phase& phase);

// Not collective. "no node of this job has the files of ranks 2-3, which were saved on 'node-7'".
std::string describe_lack(const StepState& step_state, const native::Manifest& manifest);

}  // namespace shardkeep
