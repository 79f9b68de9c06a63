// A progress bar with the rate and the time left, on standard error if that is a terminal.
#pragma once

#include <string>

#include "base/clock.h"
#include "base/mutex.h"
#include "engine/io_options.h"

namespace shardkeep::cli {

class ProgressBar {
 public:
  explicit ProgressBar(std::string label, bool is_wanted = true);
  ~ProgressBar() { clear(); }
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void start(int64_t total);
  // Returns `io`, changed to report to this bar.
  IoOptions attach(IoOptions io);
  // Takes the bar off the screen.
  void clear();

 private:
  void advance(int64_t bytes);

  std::string label_;
  bool enabled_;
  Mutex mutex_;
  int64_t total_ SK_GUARDED_BY(mutex_) = 0;
  int64_t done_ SK_GUARDED_BY(mutex_) = 0;
  Clock::time_point started_ SK_GUARDED_BY(mutex_);
  Clock::time_point drawn_ SK_GUARDED_BY(mutex_);
  bool visible_ SK_GUARDED_BY(mutex_) = false;
};

}  // namespace shardkeep::cli
