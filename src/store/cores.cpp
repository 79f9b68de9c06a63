#include "store/cores.h"

#include <sched.h>

#include <array>
#include <thread>

#include "base/text.h"
#include "store/cgroup.h"
#include "store/machine.h"

namespace shardkeep {
namespace {

std::optional<double> quota_in(const std::string& folder) {
  const std::vector<std::string> both = kernel_words(folder + "/cpu.max");
  const auto time =
      both.size() == 2 ? parse_digits(both[0]) : kernel_number(folder + "/cpu.cfs_quota_us");
  if (!time) return std::nullopt;  // "max", or -1.
  const auto period =
      both.size() == 2 ? parse_digits(both[1]) : kernel_number(folder + "/cpu.cfs_period_us");
  if (!period || *period == 0) return std::nullopt;
  return static_cast<double>(*time) / static_cast<double>(*period);
}

}  // namespace

CoreLimit affinity_limit() {
  std::array<cpu_set_t, 8> sets{};  // One has room for 1,024 cores.
  CoreLimit limit{static_cast<double>(std::thread::hardware_concurrency()), machine_identity()};
  if (::sched_getaffinity(0, sizeof(sets), sets.data()) == 0) {
    limit.cores = CPU_COUNT_S(sizeof(sets), sets.data());
    limit.holder.append(reinterpret_cast<const char*>(sets.data()), sizeof(sets));
  }
  return limit;
}

std::optional<CoreLimit> quota_limit(const std::string& root) {
  std::optional<CoreLimit> tightest;
  for (const std::string& folder : cgroup_folders("cpu", root)) {
    const auto cores = quota_in(folder);
    if (cores && (!tightest || *cores <= tightest->cores))
      tightest = {*cores, identity_of_local(folder)};
  }
  return tightest;
}

}  // namespace shardkeep
