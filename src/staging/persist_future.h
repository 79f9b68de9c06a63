// A snapshot on its way to storage, as the rank that has its slot sees it.
#pragma once

#include <mutex>

#include "node/slot.h"

namespace shardkeep {

// How to wait for whoever persists the slots.
struct WaitOptions {
  Seconds timeout{};
  std::function<void()> poll;
  std::function<std::string()> trouble;  // What is known of why it does not answer.
};

// Returns once `done()`. Fails if, before that, none of `slots` shows any life for the timeout.
void await_slots(const Slots& slots, const std::function<bool()>& done,
                 const WaitOptions& wait_options);

// Thread-safe. It learns the outcome from the slot, which must not be reused until it is settled.
class PersistFuture {
 public:
  // `slot` has been asked to be persisted. `asked` is when the user asked for it.
  PersistFuture(const SlotView& slot, Clock::time_point asked);

  struct Result {
    Outcome outcome = Outcome::kNone;
    std::optional<Error> failure;  // Unless it is committed or sealed.
    double persist_seconds = 0;    // From the start of writing.
    double commit_seconds = 0;     // From when it was asked for.
    std::string notice;            // Of a failure in retention, once it is settled.
  };

  int64_t step() const { return step_; }
  int64_t bytes() const { return bytes_; }
  // Nothing until it is decided.
  std::optional<Result> result();
  // Whether it has failed, or retention has been applied too.
  bool is_settled();
  // Until it is decided, or settled.
  void wait(bool settled, const WaitOptions& wait_options);

  // Whether the user has been told of its failure.
  bool is_raised() const { return raised_; }
  void set_raised() { raised_ = true; }

 private:
  void refresh();

  const int64_t step_;
  const int64_t bytes_;
  const uint32_t serial_;
  const Clock::time_point asked_;
  std::mutex mutex_;
  std::shared_ptr<Slot> slot_;  // Null once it is settled.
  std::optional<Result> result_;
  std::atomic<bool> raised_ = false;
};

}  // namespace shardkeep
