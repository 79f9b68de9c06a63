// Facts about this machine and this process: free memory, identity and mounts.
#pragma once

#include <cstdint>
#include <string>

namespace shardkeep {

// The bytes that could still be allocated, within the limit of the container if there is one.
int64_t available_memory();

// The free bytes of the tmpfs at `folder`; 0 if there is none.
int64_t free_shared_memory(const std::string& folder);

// Equal for all processes on one machine.
std::string host_name();
// Equal for all processes on one machine, even in containers with host names of their own.
std::string machine_identity();

// Equal for the processes that see the same `folder` on one machine, and for no others.
std::string identity_of_local(const std::string& folder);

// The folder at which the file system of a canonical `path` is mounted. The result is empty if it
// is not known. Storage is not asked.
std::string mount_point_of(const std::string& path);

int process_id();
// Sends SIGKILL.
void kill_process(int id);
int64_t user_id();

// From now on, this thread and those that it starts do not take a core from another as they wake.
void yield_to_training();

}  // namespace shardkeep
