// Commits an attempt as the checkpoint of its folder, and removes files that no manifest refers to.
#pragma once

#include <functional>

#include "native/manifest.h"
#include "native/put.h"

namespace shardkeep::native {

// Puts the manifest in place, durably, and then removes the files of earlier attempts. Every rank's
// files must be durable. Several ranks may commit one attempt at once; a rank that finds the
// manifest already there gets false.
//
// For a step of a run, `fence` fails if the attempt may no longer commit. It is called while the
// temporary manifest is in the run's folder. So whoever makes `fence` fail from now on, and then
// removes the temporary manifests there, knows that no commit will follow.
bool commit(Store& store, const std::string& folder, const Manifest& manifest, int rank,
            Replace replace, const std::function<void()>& fence = {});

// Removes what other attempts to replace the committed checkpoint in `folder` have left. One that
// is still under way then fails.
void remove_leftovers(Store& store, const std::string& folder);

// Whether `file` belongs to a save that the job of `attempt` started after it.
inline bool is_later(const FileName& file, const Attempt& attempt) {
  return file.attempt.job == attempt.job && file.attempt.serial > attempt.serial;
}

// Removes those of Shardkeep's files that `doomed` picks, and the folder if that empties it.
void remove_files(Store& store, const std::string& folder,
                  const std::function<bool(const FileName&)>& doomed);

// Fails unless a new checkpoint may be written to `folder`. `how_to_force` is for the message.
void check_destination(Store& store, const std::string& folder, Replace replace,
                       std::string_view how_to_force);

}  // namespace shardkeep::native
