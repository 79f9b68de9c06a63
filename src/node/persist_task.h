// One attempt's way from the slots of a node to its commit, on threads of its own: one that
// commits, and one for each slot. Any of them may be stuck in storage for ever, and nothing waits
// for them.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "node/slot.h"

namespace shardkeep {

class PersistTask : public std::enable_shared_from_this<PersistTask> {
 public:
  // `slots` are pending, and of one attempt. `lock` is kept for as long as any of the round's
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
  // Whether its slots have their outcome. If nothing has moved for the timeout, gives them one.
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
  std::optional<Verdict> look_ahead();
  std::optional<Verdict> needless_rescue();
  Verdict pursue();
  Verdict write_and_commit();
  Verdict explain(const Error& error);
  void write_parts();
  void write(Part& part);
  void pace(int64_t bytes);
  bool pause(Seconds time);
  bool is_awaited();
  std::vector<int> ranks();
  void guard();
  void remove_files(const std::function<void()>& work);
  Commitment look_to_commit(bool may_retry, const Guard& guard);
  void moved();
  Verdict committed(const native::Manifest& manifest, bool by_us);
  void record_failure(const Verdict& verdict);
  void publish(Stage stage, const Verdict& verdict);
  void release(Part& part);

  std::shared_ptr<Store> store_;
  const SlotHeader header_;
  std::shared_ptr<const SharedFile> persister_lock_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Part> parts_;
  std::string earlier_failure_;  // Of the try before, which is in the run's log already.
  std::optional<native::Manifest> own_commit_;
  bool resumed_ = false;  // An agent before this one had begun it.
  bool rescue_ = true;    // For all of its slots.
  std::optional<Verdict> verdict_;
  Clock::time_point decided_;
  Clock::time_point due_;  // Of the next write, under a cap on the rate.
  bool over_ = false;
  bool removing_ = false;
  std::atomic<Clock::time_point> moved_ = Clock::now();
};

}  // namespace shardkeep
