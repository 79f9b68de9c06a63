// A snapshot whose deferrable tensors are copied while training goes on.
#pragma once

#include <atomic>
#include <future>

#include "base/clock.h"
#include "engine/io_options.h"

namespace shardkeep {

// Thread-safe. It outlives the copy, as the record of how that went.
class Overlap {
 public:
  // The copy's failure, if any, is an Error in `copy`.
  explicit Overlap(std::future<void> copy) : copy_(std::move(copy)) {}

  bool is_over() const;
  // Returns the failure of the copy, once that is over. `io` may cancel the wait, but not the
  // copy.
  std::optional<Error> await(const IoOptions& io) const;
  // Waits likewise, and counts the time as part of the stall of training.
  void hold_up_training(const IoOptions& io);
  double stall_seconds() const { return stall_seconds_; }

  // Whether the user has been told of its failure.
  bool is_raised() const { return raised_; }
  void set_raised() { raised_ = true; }

 private:
  std::shared_future<void> copy_;
  std::atomic<double> stall_seconds_ = 0;
  std::atomic<bool> raised_ = false;
};

}  // namespace shardkeep
