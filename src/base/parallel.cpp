#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <thread>
#include <vector>

namespace shardkeep {

void parallel_for(int64_t count, int workers, const IndexedTask& task,
                  const std::function<void()>& poll) {
  std::atomic<int64_t> next = 0;
  std::atomic_flag has_failed;
  std::exception_ptr failure;
  const auto work = [&](int worker) {
    try {
      // A task whose index was taken always runs, because later tasks may wait for it.
      while (next < count) {
        if (worker == 0 && poll) poll();
        if (const int64_t index = next++; index < count) task(index, worker);
      }
    } catch (...) {
      next = count;
      if (!has_failed.test_and_set()) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> threads;
    for (int worker = 1; worker < std::min<int64_t>(workers, count); ++worker) {
      try {
        threads.emplace_back(work, worker);
      } catch (const std::system_error&) {
        break;  // Out of threads: the others do all the work.
      }
    }
    work(0);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace shardkeep
