// A store that repeats the calls to which storage gives no answer, within a time limit.
#pragma once

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "store/store.h"

namespace shardkeep {

// The failure of a call that had no effect, so that even one that changes storage can be repeated.
class TransientError : public Error {
 public:
  explicit TransientError(const std::string& message) : Error(Fault::kIo, message) {}
};

// Repeats a read, a stat, a listing or a lock after any Fault::kIo, and other calls on a path after
// a TransientError. A write or a sync of a file is never repeated: the second may succeed although
// the data is gone. Nor is a call on a URL, whose client does that itself.
//
// It goes on for half of `timeout`, so that those who wait for the caller hear the cause before
// their own time is up. Failures that follow each other on one thread share that time.
std::shared_ptr<Store> retrying_store(std::shared_ptr<Store> store, Seconds timeout);

// The same for any `call` that may be repeated after a TransientError.
void retry_transient(Seconds timeout, const std::function<void()>& call);

// Sets how calls on its thread are repeated, until the end of the scope.
class RetryScope {
 public:
  // For work that can be put off: repeats for at most `limit`.
  explicit RetryScope(Seconds limit);
  // For a thread of the user's: a long wait is logged, and `poll` can end it by throwing.
  RetryScope(std::function<void()> poll, Log log);
  ~RetryScope();
  RetryScope(const RetryScope&) = delete;
  RetryScope& operator=(const RetryScope&) = delete;

  struct Settings {
    Seconds limit = Seconds::max();
    std::function<void()> poll;
    Log log;
    // The first and the last failure since a repeated call last succeeded.
    std::optional<Clock::time_point> first_failure;
    Clock::time_point last_failure;
  };

 private:
  Settings own_;
  Settings* outer_;
};

}  // namespace shardkeep
