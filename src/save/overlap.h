// A snapshot whose deferrable tensors are copied while training goes on.
#pragma once

#include <atomic>
#include <future>

#include "base/clock.h"
#include "engine/background.h"
#include "engine/io_options.h"

namespace shardkeep {

// Thread-safe. It outlives the copy, as the record of how that went.
class Overlap {
 public:
  // Starts `copy`, whose failure, if any, is an Error. It `shares_cores` if the host trains.
  Overlap(Background& background, std::function<void()> copy, bool shares_cores);

  bool is_over() const;
  // Returns the failure of the copy, once that is over. `io` may cancel the wait, but not the
  // copy.
  std::optional<Error> await(const IoOptions& io) const;
  // Waits likewise, and counts the time as part of the stall of training.
  void hold_up_training(const IoOptions& io);
  double stall_seconds() const { return stall_seconds_; }
  // The seconds that training has lost to the copy: by waiting, or by sharing its cores.
  double cost() const { return std::max<double>(stall_seconds_, *shared_seconds_); }

  // Whether the user has been told of its failure.
  bool is_raised() const { return raised_; }
  void set_raised() { raised_ = true; }

 private:
  std::shared_ptr<std::atomic<double>> shared_seconds_ = std::make_shared<std::atomic<double>>();
  std::shared_future<void> copy_;
  std::atomic<double> stall_seconds_ = 0;
  std::atomic<bool> raised_ = false;
};

}  // namespace shardkeep
