// The clock for deadlines and durations.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

namespace shardkeep {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline double seconds_since(Clock::time_point start) {
  return Seconds(Clock::now() - start).count();
}

// Calls `succeeds` at once and then ever more rarely, until it returns true. Returns false if it
// has not done so within `timeout`.
template <typename Try>
bool retry_for(Seconds timeout, const Try& succeeds) {
  for (const auto start = Clock::now(); !succeeds();) {
    const Seconds waited = Clock::now() - start;
    if (waited > timeout) return false;
    std::this_thread::sleep_for(std::clamp(waited / 8, Seconds(0.001), Seconds(0.1)));
  }
  return true;
}

}  // namespace shardkeep
