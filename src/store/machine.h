// Facts about this machine and this process: free memory, identity and mounts.
#pragma once

#include <cstdint>
#include <string>

namespace shardkeep {

// In bytes.
struct Space {
  int64_t total = 0;
  int64_t free = 0;
};

// This machine's memory, or the cgroup's if that has a limit. Cached files count as free.
Space memory_space();
// Those of the file system at `folder`; zeros if there is none.
Space space_of(const std::string& folder);
// By how much this process has once been larger than it is now, apart from any `Memory`.
int64_t memory_given_back();

// TMPDIR, or the system's folder.
std::string temporary_folder();

// Equal for all processes on one machine.
std::string host_name();
// Equal for all processes on one machine, even in containers with host names of their own.
std::string machine_identity();

// Equal for the processes that see the same `folder` on one machine, and for no others.
std::string identity_of_local(const std::string& folder);

struct Mount {
  std::string point;
  std::string type;  // Such as "ext4".
};
// Of the file system of a canonical `path`. It is empty if it is not known. Storage is not asked.
Mount mount_of(const std::string& path);

// This process's. INT64_MAX stands for none.
struct Limits {
  int64_t open_files, file_size, address_space, locked_memory;
};
Limits process_limits();

int process_id();
// Sends SIGKILL.
void kill_process(int id);
int64_t user_id();

// From now on, this thread and those that it starts do not take a core from another as they wake.
void yield_to_training();

}  // namespace shardkeep
