#include "store/machine.h"

#include <mntent.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <memory>

#include "base/numbers.h"
#include "store/cgroup.h"
#include "store/memory.h"

namespace shardkeep {
namespace {

// The names of a cgroup's files and counters.
struct MemoryController {
  const char* limit;
  const char* usage;
  std::array<const char*, 2> caches;  // Usage includes these, and the kernel can drop them.
};
constexpr std::array<MemoryController, 3> kMemoryControllers = {{
    {"/memory.max", "/memory.current", {"inactive_file", "active_file"}},
    {"/memory.high", "/memory.current", {"inactive_file", "active_file"}},
    {"/memory.limit_in_bytes",
     "/memory.usage_in_bytes",
     {"total_inactive_file", "total_active_file"}},
}};

}  // namespace

Space memory_space() {
  const auto bytes = [](const char* key) {
    return kernel_number("/proc/meminfo", key).value_or(0) * kKiB;
  };
  const Space machine{bytes("MemTotal:"), bytes("MemAvailable:")};
  Space space = machine;
  for (const std::string& folder : cgroup_folders("memory")) {
    for (const MemoryController& names : kMemoryControllers) {
      const auto limit = kernel_number(folder + names.limit);
      if (!limit || *limit >= machine.total) continue;
      int64_t usage = kernel_number(folder + names.usage).value_or(0);
      for (const char* cache : names.caches)
        usage -= kernel_number(folder + "/memory.stat", cache).value_or(0);
      space.total = std::min(space.total, *limit);
      space.free = std::min(space.free, *limit - std::clamp<int64_t>(usage, 0, *limit));
    }
  }
  return space;
}

Space space_of(const std::string& folder) {
  struct statvfs status{};
  if (::statvfs(folder.c_str(), &status) != 0) return {};
  if (status.f_blocks == 0) return {INT64_MAX, INT64_MAX};  // Mounted with no limit.
  return {static_cast<int64_t>(status.f_blocks * status.f_frsize),
          static_cast<int64_t>(status.f_bavail * status.f_frsize)};
}

int64_t memory_given_back() {
  const auto bytes = [](const char* key) {
    return kernel_number("/proc/self/status", key).value_or(0) * kKiB;
  };
  // The kernel's peak does not tell whether it had the slots in it. It had none at the first call.
  static std::atomic<int64_t> peak;
  const Memory::Usage& own = Memory::usage();
  peak = std::max<int64_t>(peak, bytes("VmHWM:") - bytes("RssFile:") - own.most_mapped);
  return std::max<int64_t>(peak - std::max<int64_t>(bytes("RssAnon:") - own.allocated, 0), 0);
}

std::string temporary_folder() {
  std::error_code ignored;
  return std::filesystem::temp_directory_path(ignored);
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

Mount mount_of(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> table(::setmntent("/proc/self/mounts", "re"),
                                                    ::endmntent);
  Mount found;
  mntent entry{};
  std::vector<char> line(64 * kKiB);
  while (table && ::getmntent_r(table.get(), &entry, line.data(), static_cast<int>(line.size()))) {
    const std::string point = entry.mnt_dir;
    // An automounter's entry stays when the file system has gone.
    if (point.size() < found.point.size() || std::string_view(entry.mnt_type) == "autofs") continue;
    if ((path + "/").starts_with(point == "/" ? point : point + "/"))
      found = {point, entry.mnt_type};
  }
  return found;
}

Limits process_limits() {
  const auto limit_on = [](auto resource) {
    rlimit limit{};
    ::getrlimit(resource, &limit);
    return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, INT64_MAX));
  };
  return {limit_on(RLIMIT_NOFILE), limit_on(RLIMIT_FSIZE), limit_on(RLIMIT_AS),
          limit_on(RLIMIT_MEMLOCK)};
}

int process_id() { return ::getpid(); }

void kill_process(int id) { ::kill(id, SIGKILL); }

int64_t user_id() { return ::geteuid(); }

void yield_to_training() {
  const sched_param none{};
  ::sched_setscheduler(0, SCHED_BATCH, &none);
}

}  // namespace shardkeep
