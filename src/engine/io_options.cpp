#include "engine/io_options.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "store/cores.h"

namespace shardkeep {

int default_threads(int on_cores, int in_quota) {
  constexpr double kMost = 16;  // More would only wait for memory.
  static const std::optional<CoreLimit> kQuota = quota_limit();
  // Rounded down, since a group that overruns its quota is stopped whole, training and all.
  const double share =
      std::min(affinity_limit().cores / on_cores, kQuota ? kQuota->cores / in_quota : kMost);
  return static_cast<int>(std::clamp(share, 1.0, kMost));
}

void run_tasks(const IoOptions& io, int64_t count, int workers,
               const std::function<void(int64_t, int)>& task) {
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  const auto work = [&](int worker) {
    try {
      // A task that is taken is run, as later ones may wait for it.
      while (next < count) {
        if (worker == 0) io.check();
        if (const int64_t index = next++; index < count) task(index, worker);
      }
    } catch (...) {
      next = count;
      const std::scoped_lock lock(mutex);
      if (!failure) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> threads;
    for (int worker = 1; worker < std::min<int64_t>(workers, count); ++worker) {
      try {
        threads.emplace_back(work, worker);
      } catch (const std::system_error&) {
        break;  // Out of threads: those that there are do all the work.
      }
    }
    work(0);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace shardkeep
