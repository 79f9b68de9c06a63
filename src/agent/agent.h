// The agent of one run on one machine. It persists the slots of the local ranks, rescues them when
// their trainers die, and frees them in the end. All that it knows is in the slots.
#pragma once

#include "base/log.h"
#include "node/node.h"

namespace shardkeep {

struct AgentOptions {
  std::string run;  // Canonical.
  std::string shared_memory = "/dev/shm";
  // Whether it serves one job after another, and stands by while there is another agent. Otherwise
  // it ends when it is not needed.
  bool resident = false;
  std::function<void()> ready;  // Called once trainers can connect.
  Log log;
};

// Once `stop` is set, it persists the newest complete step and returns; false if that has failed.
// If this returns while storage is stuck, threads go on writing until the process ends.
bool run_agent(const std::shared_ptr<Store>& store, const AgentOptions& options,
               const std::atomic<bool>& stop);

// How to run the shardkeep program, or for a URL the Python that hosts it.
struct Launcher {
  std::vector<std::string> command;
  std::string input;  // It may hold credentials.
};

// Starts an agent that outlives this process.
void start_agent(const Launcher& launcher, const std::string& run,
                 const std::string& shared_memory);

// Replaces an agent that an earlier job has started with another `Store::access_digest`. Its
// credentials may have expired.
void renew_agent(const Launcher& launcher, uint64_t access, const std::string& run,
                 const std::string& shared_memory);

}  // namespace shardkeep
