// The one parallel loop.
#pragma once

#include <cstdint>
#include <functional>

namespace shardkeep {

using IndexedTask = std::function<void(int64_t index, int worker)>;

// Runs `task` for each index below `count`, starting them in rising order, on up to `workers`
// threads. The caller is worker 0, and calls `poll` before each task of its own. After an exception
// no task starts, and the first exception is rethrown once all threads have ended.
void parallel_for(int64_t count, int workers, const IndexedTask& task,
                  const std::function<void()>& poll = {});

}  // namespace shardkeep
