// Keeps the time that saves take within a share of the job's, by skipping saves to memory.
#pragma once

#include <deque>

#include "checkpointer/saved.h"

namespace shardkeep {

// A rank earns its share of the time that passes, and pays for each save. A save to memory is due
// once every rank can pay for it. When ranks compare their balances, they agree on how many calls
// they then skip in silence, with no collective.
class Budget {
 public:
  // `job` must outlive it. Without `max_overhead`, every save is due.
  explicit Budget(const JobContext& job) : job_(job) {}

  struct Request {
    int64_t step = 0;
    bool is_required = false;  // It is due whatever it costs. All ranks give the same.
    bool is_urgent = false;    // It is due on all ranks, as this one is to stop or has a failure.
    bool may_stop = false;     // A signal may come, so the ranks must hear each other at each call.
    Level level = Level::kInfo;     // At which the interval between snapshots is logged.
    std::function<bool()> is_busy;  // Whether a save would have to wait.
  };
  // Collective. The cost of a save that is due counts from here. Until that save, it stays due.
  bool is_due(const Request& request);
  // For a save to memory whose step is unknown. Returns whether the other ranks skip it in silence.
  bool skip_in_silence();
  // Call it as a save begins, and then `charge` unless the save fails.
  void begin_save() { due_step_.reset(); }
  void charge(const Saved& saved);
  // After a restore. The next two saves are due.
  void reset() { history_ = {}; }
  // Warns if the job ends with steps that were skipped.
  void report_end() const;

 private:
  struct Point {
    int64_t step = 0;
    Clock::time_point time;
  };
  struct History {
    std::optional<Point> compared;  // The last comparison, or the end of the save that it let in.
    int64_t calls = 0;              // Since the last comparison.
    uint64_t silent_calls_left = 0;
    int64_t saves = 0;
    std::optional<int64_t> saved_step;
    std::optional<int64_t> skipped_step;  // Since that one.
    std::optional<Saved> unpaid;          // The last save, until its cost is known.
    std::deque<double> costs;             // Of the newest saves, without their set-up.
    double balance = 0;
    Clock::time_point earned_until;
    double logged_interval = 0;
    double longest_interval = 0;  // Of those that were worth more than Level::kInfo.
  };
  double share() const { return job_.options.max_overhead.value_or(1); }
  double expected_cost() const;
  void settle(Clock::time_point now);
  void pay(double seconds);
  uint64_t silent_calls_within(double seconds, const Point& now) const;
  bool compare(const Request& request);
  void log_interval(const Point& now, Level level);

  const JobContext& job_;
  History history_;
  std::optional<int64_t> due_step_;
  double comparison_seconds_ = 0;  // The shortest so far, which has the least wait for others.
};

}  // namespace shardkeep
