// A progress bar with the rate and the time left, on standard error if that is a terminal.
#pragma once

#include <mutex>
#include <string>

#include "base/clock.h"
#include "engine/io_options.h"

namespace shardkeep::cli {

class ProgressBar {
 public:
  explicit ProgressBar(std::string label, bool is_wanted = true);
  ~ProgressBar() { clear(); }
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;

  void start(int64_t total);
  // `io`, reporting to this bar.
  IoOptions attach(IoOptions io);
  // Takes the bar off the screen.
  void clear();

 private:
  void advance(int64_t bytes);

  std::string label_;
  bool enabled_;
  std::mutex mutex_;
  int64_t total_ = 0;
  int64_t done_ = 0;
  Clock::time_point started_;
  Clock::time_point drawn_;
  bool visible_ = false;
};

}  // namespace shardkeep::cli
