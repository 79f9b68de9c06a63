// Finds out, within a minute, whether this machine and a storage are fit for a job.
#pragma once

#include "doctor/finding.h"
#include "engine/io_options.h"
#include "store/launcher.h"
#include "store/store.h"

namespace shardkeep::doctor {

struct Options {
  std::string path;  // Where a run is to lie. It need not exist.
  std::string shared_memory;
  std::string program;
  std::optional<Launch> launch;
  IoOptions io;
};

struct Examination {
  std::vector<Finding> findings;
  bool is_stuck = false;  // A thread still waits for storage, so the process must end abruptly.
};

// Under a launcher, all ranks call it. Each checks its network and its GPU, and the first of each
// machine checks the rest.
Examination examine(const std::shared_ptr<Store>& store, const Options& options);

}  // namespace shardkeep::doctor
