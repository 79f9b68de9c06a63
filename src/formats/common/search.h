// Finds the checkpoint inside a folder that is not one itself.
#pragma once

#include "store/store.h"

namespace shardkeep {

bool has_checkpoint_suffix(const std::string& name);

bool is_latest_name(std::string_view name);

// The path that the folder's `latest` or `latest_universal` names: the first that exists.
std::optional<std::string> named_as_latest(Store& store, const std::string& folder);

struct NamedStep {
  int64_t step = 0;
  std::string name;
  friend auto operator<=>(const NamedStep&, const NamedStep&) = default;
};

// By rising step, the names in `folder` that any system gives a step: "checkpoint-500",
// "step-000000500".
std::vector<NamedStep> steps_in(Store& store, const std::string& folder);

// The step in a name such as "checkpoint-500". A bare number is none: it may be that of a disk.
std::optional<int64_t> step_in_name(const std::string& name);

struct Lead {
  std::string path;
  std::string note;  // Says which was chosen, if there were others.
};

// A model of the hub's cache leads to its main snapshot; a run, to its latest or else its highest
// step; any other folder, to the one checkpoint in it. Returns nothing if it has none. Fails if it
// is unclear which is meant.
std::optional<Lead> search_folder(Store& store, const std::string& folder);

}  // namespace shardkeep
