#include "engine/background.h"

#include <utility>

#include "store/machine.h"

namespace shardkeep {

Background::~Background() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

std::future<void> Background::run(std::function<void()> job) {
  std::future<void> result;
  {
    const MutexLock lock(mutex_);
    if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
    result = jobs_.emplace_back(Job{std::move(job), {}}).done.get_future();
  }
  changed_.notify_one();
  return result;
}

void Background::serve() {
  yield_to_training();
  while (true) {
    MutexLock lock(mutex_);
    while (!stopping_ && jobs_.empty()) changed_.wait(lock);
    if (jobs_.empty()) return;
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    try {
      std::exchange(job.work, nullptr)();
      job.done.set_value();
    } catch (...) {
      job.done.set_exception(std::current_exception());
    }
  }
}

}  // namespace shardkeep
