#include "engine/io_options.h"

#include <algorithm>

#include "store/cores.h"

namespace shardkeep {

int default_threads(int on_cores, int in_quota) {
  constexpr double kMost = 16;  // More would only wait for memory.
  static const std::optional<CoreLimit> kQuota = quota_limit();
  // Rounded down, because a cgroup that overruns its quota is stopped, training included.
  const double share =
      std::min(affinity_limit().cores / on_cores, kQuota ? kQuota->cores / in_quota : kMost);
  return static_cast<int>(std::clamp(share, 1.0, kMost));
}

}  // namespace shardkeep
