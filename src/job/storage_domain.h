// Which ranks see the same folder under the job's path. With shared storage all do; with
// node-local folders, those of one machine.
#pragma once

#include "comm/collectives.h"
#include "run/generation.h"

namespace shardkeep {

struct StorageDomain {
  bool leads = true;  // This rank is the lowest that sees its folder, and acts there for all.
  int count = 1;      // How many different folders the job has.
};

struct LatestGeneration {
  Generation newest;
  int folders = 0;  // How many of the job's folders have any generation.
};

// Collective. Unless `node_local`, all ranks are taken to see one folder.
StorageDomain find_storage_domain(Store& store, const std::string& folder, bool node_local,
                                  Group& group, const Phase& phase);

// Collective. The ranks that `look`, at least one for each folder, read the generation of `run`.
LatestGeneration find_latest_generation(Store& store, const std::string& run, bool look,
                                        Group& group, const Phase& phase);

}  // namespace shardkeep
