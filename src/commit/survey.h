// How the steps in node-local folders stand, when all of those are taken together.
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
  std::vector<int> knowers;                  // The ranks that see its manifest.
  std::optional<native::Manifest> receipts;  // Joined, if none does.
  std::vector<int> lacking;  // Of the ranks that saved it: no folder has their files.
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

// `list` is called on the ranks that `look`, at least one for each disk.
Survey survey_steps(Store& store, bool look, const std::function<StepFolders()>& list,
                    const Generation& generation, Group& group, const Phase& phase);

// `folder` is this rank's for the step.
native::Manifest manifest_of(const StepState& step_state, Store& store, const std::string& folder,
                             Group& group, const Phase& phase);

// Not collective. "no node has the files of ranks 2-3, which were saved on 'node-7'".
std::string describe_lack(const StepState& step_state, const native::Manifest& manifest);

}  // namespace shardkeep
