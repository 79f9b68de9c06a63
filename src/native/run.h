// The steps of a run, as its folders show them. There is no pointer to the newest.
#pragma once

#include "native/manifest.h"
#include "store/store.h"

namespace shardkeep::native {

struct StepFolder {
  int64_t step = 0;
  std::string path;
  bool committed = false;  // It has a manifest, which may yet turn out to be damaged.
  bool is_link = false;
  bool superseded = false;   // Committed, but left behind by a rollback.
  bool is_dangling = false;  // A link to nothing.

  // Whether a restore may choose it.
  bool counts() const { return committed && !superseded; }
};

// Returns the steps in rising order; none if `run` is not there.
std::vector<StepFolder> list_steps(Store& store, const std::string& run);

// Returns the newest step that `counts`.
std::optional<StepFolder> newest_committed(const std::vector<StepFolder>& steps);

// Returns a message if `folder` is named for another step than the one that it `holds`.
std::optional<std::string> wrong_folder_name(const std::string& folder,
                                             std::optional<int64_t> holds);

bool has_manifest(Store& store, const std::string& folder);
// Returns nothing unless the folder's manifest is that of `attempt`.
std::optional<Manifest> manifest_if_committed(Store& store, const std::string& folder,
                                              const Attempt& attempt);
inline bool is_committed(Store& store, const std::string& folder, const Attempt& attempt) {
  return manifest_if_committed(store, folder, attempt).has_value();
}

// Whether a folder with no manifest looks as if it once had one: it has an index, which is written
// last, but none of the receipts and markers that an unfinished save has next.
bool seems_to_have_lost_manifest(Store& store, const std::string& folder);

// The manifest of a committed checkpoint, with every rank.
Manifest read_manifest(Store& store, const std::string& folder);

// The same, but nothing if there is none, or it is damaged or of a later version.
std::optional<Manifest> find_manifest(Store& store, const std::string& folder);

// Keeps retention from deleting a step for as long as the result lives. Fails with Fault::kNotFound
// if retention was first.
std::unique_ptr<Lock> pin(Store& store, const std::string& folder);

// Fails unless each of the manifest's files is there with its size. Reads none. Returns their
// total. Of a node-local checkpoint, only the ranks that have any file here count.
int64_t check_sizes(Store& store, const std::string& folder, const Manifest& manifest);

// The files in `folder` that have names which Shardkeep gives, apart from the manifest.
std::vector<FileName> list_files(Store& store, const std::string& folder);

}  // namespace shardkeep::native
