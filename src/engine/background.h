// A thread for work that goes on beside training.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <thread>

#include "base/mutex.h"

namespace shardkeep {

// The thread is kept between jobs: waking it takes no core from training, as starting one would.
class Background {
 public:
  Background() = default;
  // Waits for all jobs.
  ~Background();
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;

  // Jobs run in order. When the result is ready, `job` has been destroyed.
  std::future<void> run(std::function<void()> job);

 private:
  struct Job {
    std::function<void()> work;
    std::promise<void> done;
  };
  void serve();

  Mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_ SK_GUARDED_BY(mutex_);
  bool stopping_ SK_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace shardkeep
