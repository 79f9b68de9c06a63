// The options for running a plan: threads, a bound on buffers, progress and cancellation.
#pragma once

#include <cstdint>
#include <functional>

#include "base/numbers.h"
#include "base/parallel.h"

namespace shardkeep {

struct IoOptions {
  int threads = 1;                  // For work that is bound by the processor.
  int64_t max_memory = 128 * kMiB;  // For all buffers of one operation.
  // Told of bytes done, on any thread.
  std::function<void(int64_t bytes)> progress;
  // Called now and then on the thread that started the work, which it cancels by throwing.
  std::function<void()> poll;
  bool is_serial = false;
  // Filling any buffer takes a pass over a whole matrix, so a write uses few, large buffers.
  bool transposes = false;
  // If it is set, a write from memory calls it before each piece, and so can be held back.
  std::function<void(int64_t bytes)> pace;

  void advance(int64_t bytes) const {
    if (progress) progress(bytes);
  }
  void check() const {
    if (poll) poll();
  }
  // For work inside another task: no further thread, and by default the smallest buffer.
  static IoOptions serial(int64_t max_memory = 0) { return {1, max_memory, {}, {}, true}; }
};

// The number of threads for this process, if `on_cores` processes may run on the same cores and
// `in_quota` share a cgroup's quota.
int default_threads(int on_cores, int in_quota);
inline int default_threads(int ranks_on_node = 1) {
  return default_threads(ranks_on_node, ranks_on_node);
}

// `parallel_for`, cancelled by `io.poll`.
inline void run_tasks(const IoOptions& io, int64_t count, int workers, const IndexedTask& task) {
  parallel_for(count, workers, task, io.poll);
}

}  // namespace shardkeep
