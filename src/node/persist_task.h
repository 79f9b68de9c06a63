// One attempt's way from the slots of a node to its commit, on threads of its own: one that
// commits, and one for each slot. Any of them may be stuck in storage for ever, and nothing waits
// for them.
#pragma once

#include <condition_variable>
#include <deque>

#include "base/mutex.h"
#include "node/slot.h"

namespace shardkeep {

class PersistTask : public std::enable_shared_from_this<PersistTask> {
 public:
  // `slots` are pending, and of one attempt. `lock` is kept for as long as any of the task's
  // threads lives. `ended` is called on the one that commits.
  static std::shared_ptr<PersistTask> start(std::shared_ptr<Store> store,
                                            const std::vector<SlotView>& slots,
                                            std::shared_ptr<const SharedFile> lock,
                                            std::function<void()> ended);

  const native::Attempt& attempt() const { return header_.target.attempt; }
  // Adds another rank's slot, unless it is too late for that.
  void offer(const SlotView& slot);
  // Whether it is still using the slot. After it is over, only a stuck write or removal does.
  bool holds(const Slot& slot);
  // Whether its slots have their outcome. After the timeout with no progress, it fails them.
  bool is_over();

  PersistTask(std::shared_ptr<Store> store, SlotHeader header)
      : store_(std::move(store)), header_(std::move(header)) {}

 private:
  struct Part {
    SlotView view;
    Clock::time_point began;
    bool started = false;
    bool writing = false;
    bool held = true;
    std::optional<Error> failure;
  };
  struct Verdict {
    Outcome outcome = Outcome::kFailed;
    bool prunes = false;
    Fault fault = Fault::kIo;
    std::string message;
  };

  void run();
  std::optional<Verdict> early_verdict();
  std::optional<Verdict> needless_rescue();
  Verdict persist();
  Verdict write_and_commit();
  Verdict verdict_for(const Error& error);
  void write_parts();
  void write(Part& part);
  void pace(int64_t bytes);
  bool pause(Seconds time);
  bool is_awaited();
  std::vector<int> ranks();
  void guard();
  void remove_files(const std::function<void()>& work);
  Commitment try_to_commit(bool may_retry, const Guard& guard);
  void note_progress();
  Verdict committed(const native::Manifest& manifest, bool by_us);
  void record_failure(const Verdict& verdict);
  void publish(Stage stage, const Verdict& verdict) SK_REQUIRES(mutex_);
  void release(Part& part) SK_REQUIRES(mutex_);

  std::shared_ptr<Store> store_;
  const SlotHeader header_;
  std::shared_ptr<const SharedFile> persister_lock_;

  Mutex mutex_;
  std::condition_variable changed_;
  std::deque<Part> parts_ SK_GUARDED_BY(mutex_);
  std::string earlier_failure_;  // The last try's, which the run's log has already.
  std::optional<native::Manifest> own_commit_;
  bool resumed_ SK_GUARDED_BY(mutex_) = false;  // An agent before this one had begun it.
  bool rescue_ SK_GUARDED_BY(mutex_) = true;    // All of its slots are being rescued.
  std::optional<Verdict> verdict_ SK_GUARDED_BY(mutex_);
  Clock::time_point decided_ SK_GUARDED_BY(mutex_);
  Clock::time_point due_ SK_GUARDED_BY(mutex_);  // When write_rate allows the next write.
  bool over_ SK_GUARDED_BY(mutex_) = false;
  bool removing_ SK_GUARDED_BY(mutex_) = false;
  std::atomic<Clock::time_point> last_progress_ = Clock::now();
};

}  // namespace shardkeep
