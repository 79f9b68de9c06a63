// The means with which a plan is run: threads, a bound on buffers, progress and cancellation.
#pragma once

#include <cstdint>
#include <functional>

#include "base/numbers.h"

namespace shardkeep {

struct IoOptions {
  int threads = 1;                  // For work that is bound by the processor.
  int64_t max_memory = 128 * kMiB;  // For all buffers of one operation.
  // Told of bytes done, on any thread.
  std::function<void(int64_t bytes)> progress;
  // Called now and then on the thread that started the work, which it cancels by throwing.
  std::function<void()> poll;
  bool is_serial = false;
  // Each buffer that is written takes a pass over a whole matrix, so they had better be few.
  bool transposes = false;
  // If it is set, a write from memory calls it before each piece, and so can be held back.
  std::function<void(int64_t bytes)> pace;

  void advance(int64_t bytes) const {
    if (progress) progress(bytes);
  }
  void check() const {
    if (poll) poll();
  }
  // For work inside one of this engine's tasks: no further thread, and by default the least buffer.
  static IoOptions serial(int64_t max_memory = 0) { return {1, max_memory, {}, {}, true}; }
};

// The threads for one of `on_cores` processes that may run on the same cores, and of `in_quota`
// that share a cgroup's quota.
int default_threads(int on_cores, int in_quota);
inline int default_threads(int ranks_on_node = 1) {
  return default_threads(ranks_on_node, ranks_on_node);
}

// Runs `task(index, worker)` for each index below `count`, in rising order of starts, on up to
// `workers` threads, of which the caller is number 0. After an exception no task starts, and it is
// rethrown once all have ended.
void run_tasks(const IoOptions& io, int64_t count, int workers,
               const std::function<void(int64_t index, int worker)>& task);

}  // namespace shardkeep
