// A snapshot on its way to storage, as the rank that has its slot sees it.
#pragma once

#include "base/mutex.h"
#include "node/slot.h"

namespace shardkeep {

// How to wait for the persister.
struct WaitOptions {
  Seconds timeout{};
  std::function<void()> poll;
  std::function<std::string()> trouble;  // Why the agent does not answer, if that is known.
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
    std::string notice;            // Why retention has failed, if it has, once it is settled.
  };

  int64_t step() const { return step_; }
  int64_t bytes() const { return bytes_; }
  // Nothing until it is decided.
  std::optional<Result> result();
  // Whether it has failed, or retention has been applied too.
  bool is_settled();
  // Waits until it is decided, or with `settled` until retention is over too.
  void wait(bool settled, const WaitOptions& wait_options);

  // Whether the user has been told of its failure.
  bool is_raised() const { return raised_; }
  void set_raised() { raised_ = true; }

 private:
  void refresh() SK_REQUIRES(mutex_);

  const int64_t step_;
  const int64_t bytes_;
  const uint32_t serial_;
  const Clock::time_point asked_;
  Mutex mutex_;
  std::shared_ptr<Slot> slot_ SK_GUARDED_BY(mutex_);  // Null once it is settled.
  std::optional<Result> result_ SK_GUARDED_BY(mutex_);
  std::atomic<bool> raised_ = false;
};

}  // namespace shardkeep
