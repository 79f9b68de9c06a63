#include "store/machine.h"

#include <mntent.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <memory>

#include "base/numbers.h"
#include "store/cgroup.h"

namespace shardkeep {
namespace {

// The memory that a cgroup has left. Its usage includes cached files, which the kernel can drop.
int64_t free_cgroup_memory(const std::string& folder, const char* limit_file,
                           const char* usage_file, const char* cache_key) {
  const auto limit = kernel_number(folder + limit_file);
  const auto usage = limit ? kernel_number(folder + usage_file) : std::nullopt;
  if (!limit || !usage) return INT64_MAX;
  const int64_t cached = kernel_number(folder + "/memory.stat", cache_key).value_or(0);
  return *limit - std::max<int64_t>(*usage - cached, 0);
}

}  // namespace

int64_t available_memory() {
  int64_t room = kernel_number("/proc/meminfo", "MemAvailable:").value_or(0) * kKiB;
  for (const std::string& folder : cgroup_folders("memory")) {
    room = std::min({room,
                     free_cgroup_memory(folder, "/memory.max", "/memory.current", "inactive_file"),
                     free_cgroup_memory(folder, "/memory.limit_in_bytes", "/memory.usage_in_bytes",
                                        "total_inactive_file")});
  }
  return room;
}

int64_t free_shared_memory(const std::string& folder) {
  struct statvfs status{};
  if (::statvfs(folder.c_str(), &status) != 0) return 0;
  if (status.f_blocks == 0) return INT64_MAX;  // Mounted with no limit.
  return static_cast<int64_t>(status.f_bavail * status.f_frsize);
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string machine_identity() {
  const std::vector<std::string> boot = kernel_words("/proc/sys/kernel/random/boot_id");
  return boot.empty() ? host_name() : boot[0];
}

std::string identity_of_local(const std::string& folder) {
  struct stat status{};
  ::stat(folder.c_str(), &status);
  return fmt::format("{} {} {}", machine_identity(), status.st_dev, status.st_ino);
}

std::string mount_point_of(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> table(::setmntent("/proc/self/mounts", "re"),
                                                    ::endmntent);
  std::string found;
  mntent entry{};
  std::vector<char> line(64 * kKiB);
  while (table && ::getmntent_r(table.get(), &entry, line.data(), static_cast<int>(line.size()))) {
    const std::string point = entry.mnt_dir;
    // An automounter's entry stays when the file system has gone.
    if (point.size() <= found.size() || std::string_view(entry.mnt_type) == "autofs") continue;
    if ((path + "/").starts_with(point == "/" ? point : point + "/")) found = point;
  }
  return found;
}

int process_id() { return ::getpid(); }

void kill_process(int id) { ::kill(id, SIGKILL); }

int64_t user_id() { return ::geteuid(); }

void yield_to_training() {
  const sched_param none{};
  ::sched_setscheduler(0, SCHED_BATCH, &none);
}

}  // namespace shardkeep
