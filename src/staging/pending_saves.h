// A rank's saves that are unfinished, or that have failed without the user hearing of it.
#pragma once

#include "base/log.h"
#include "staging/persist_future.h"

namespace shardkeep {

class PendingSaves {
 public:
  explicit PendingSaves(Log log) : log_(std::move(log)) {}

  void add(std::shared_ptr<PersistFuture> future) {
    entries_.push_back({std::move(future), false});
  }
  // A save of an earlier job. It is waited for, but its failure is only a warning.
  void add_inherited(std::shared_ptr<PersistFuture> future) {
    entries_.push_back({std::move(future), true});
  }

  // Logs and forgets those that are over. Returns whether a failure is still to be raised.
  bool review();
  // Waits for all, and raises the failures.
  void drain(const WaitOptions& wait_options);

 private:
  struct Entry {
    std::shared_ptr<PersistFuture> future;
    bool inherited;
  };
  void report(const Entry& entry, const PersistFuture::Result& result);

  Log log_;
  std::vector<Entry> entries_;
  std::string last_notice_;  // So that a warning that repeats is given only once.
};

// "1.39 GiB in 0.092 s (15.1 GiB/s)".
std::string format_transfer(int64_t bytes, double seconds);

}  // namespace shardkeep
