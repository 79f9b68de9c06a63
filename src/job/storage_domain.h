// Which ranks see the same folder under one path, and that they see the same in it.
#pragma once

#include "comm/group.h"
#include "run/generation.h"

namespace shardkeep {

struct StorageDomain {
  bool leads = true;  // This rank is the lowest that sees its folder, and acts there for all.
  int count = 1;      // Of the job's disks.

  bool is_one_of_many() const { return count > 1; }
};

struct LatestGeneration {
  Generation newest;
  int folders = 0;  // That have any generation.
};

// All of these are collective.

// Unless `node_local`, all ranks are taken to see one.
StorageDomain find_storage_domain(Store& store, const std::string& folder, bool node_local,
                                  Group& group, const std::string& phase);

// What the ranks that `look`, at least one for each disk, find in `run`.
LatestGeneration find_latest_generation(Store& store, const std::string& run, bool look,
                                        Group& group, const std::string& phase);

// Makes `folder`, and fails unless it can be written and is the same folder on every rank.
void check_shared_folder(Store& store, const std::string& folder, const native::Attempt& attempt,
                         Group& group, const std::string& phase);

// For a shared file system that may show writes late: waits until the ranks that `look`, one on
// each machine, all see the same generation and steps in `run`.
void align_views(Store& store, const std::string& run, bool look, Group& group,
                 const std::string& phase);

}  // namespace shardkeep
