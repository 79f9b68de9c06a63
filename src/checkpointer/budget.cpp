#include "checkpointer/budget.h"

#include <cmath>

#include "base/text.h"

namespace shardkeep {
namespace {

constexpr size_t kRememberedCosts = 3;
// A job's first save plans and checks itself, so only its second shows what saves cost.
constexpr int64_t kFirstTypicalSave = 2;
// One slow save delays the next by at most this many intervals.
constexpr double kMostDebt = 3;
constexpr double kShareForComparisons = 0.1;
// Only a comparison can show that steps have become slower.
constexpr double kMostCallsPerComparison = 16;

}  // namespace

double Budget::expected_cost() const {
  std::vector<double> costs(history_.costs.begin(), history_.costs.end());
  std::ranges::sort(costs);
  return costs.empty() ? 0 : costs[(costs.size() - 1) / 2];
}

void Budget::pay(double seconds) {
  history_.balance = std::max(history_.balance - seconds, -kMostDebt * expected_cost());
}

// Nothing is put by beyond the cost of one save, so no burst of saves follows a pause.
void Budget::settle(Clock::time_point now) {
  History& own = history_;
  if (const auto& saved = own.unpaid; saved && (!saved->overlap || saved->overlap->is_over())) {
    const double cost = saved->stall_seconds + (saved->overlap ? saved->overlap->cost() : 0);
    if (own.saves >= kFirstTypicalSave)
      own.costs.push_back(std::max(cost - saved->setup_seconds - saved->wait_seconds, 0.0));
    if (own.costs.size() > kRememberedCosts) own.costs.pop_front();
    pay(std::max(cost, own.balance));
    own.unpaid.reset();
  }
  if (own.unpaid) return;
  const Seconds passed = now - std::exchange(own.earned_until, now);
  own.balance = std::min(own.balance + (share() * passed.count()), expected_cost());
}

// How many calls come before the one that is due, `seconds` from now. Steps may become slower, so
// their pace is trusted for only twice as many calls as it was measured over.
uint64_t Budget::silent_calls_within(double seconds, const Point& now) const {
  const std::optional<Point>& last = history_.compared;
  if (!last || now.step <= last->step || seconds <= 0 || job_.group.size() == 1) return 0;
  const double spans = std::min(seconds / Seconds(now.time - last->time).count(), 2.0);
  const double calls = std::ceil(static_cast<double>(history_.calls) * spans);
  return static_cast<uint64_t>(std::clamp(calls, 1.0, kMostCallsPerComparison)) - 1;
}

bool Budget::compare(const Request& request) {
  History& own = history_;
  const Point now{request.step, Clock::now()};
  settle(now.time);
  log_interval(now, request.level);
  const double interval = expected_cost() / share();
  const double missing = interval - (own.balance / share());
  const bool is_required =
      request.is_required || own.saves < kFirstTypicalSave || now.step < own.saved_step;
  const bool objects = !is_required && (own.unpaid || missing > 0 || request.is_busy());
  struct Votes {
    Vote objects, is_urgent, may_stop, calls_if_skipped, calls_if_saved;
  };
  Votes all{.objects = objects,
            .is_urgent = request.is_urgent,
            .may_stop = request.may_stop,
            .calls_if_skipped = silent_calls_within(objects ? missing : 0, now),
            .calls_if_saved = silent_calls_within(interval, now)};
  if (job_.group.size() > 1) {
    const Phase phase(fmt::format("budget {} {}", now.step, request.is_required),
                      fmt::format("the save of step {}{}", now.step,
                                  request.is_required ? "" : " (persist=False)"));
    all = agree(job_.group, phase, {}, all);
    const double seconds = seconds_since(now.time);
    if (comparison_seconds_ == 0 || seconds < comparison_seconds_) comparison_seconds_ = seconds;
    // Between very short steps, comparisons must not leave nothing for the saves.
    if (own.compared && !all.may_stop) {
      const double earned = share() * Seconds(now.time - own.compared->time).count();
      pay(std::min(comparison_seconds_, kShareForComparisons * earned));
    }
  }
  const bool is_due = !all.objects || all.is_urgent;
  const uint64_t calls = is_due ? all.calls_if_saved.sum / static_cast<uint64_t>(job_.group.size())
                                : all.calls_if_skipped.sum / all.objects.sum;
  own.silent_calls_left = all.may_stop ? 0 : calls;
  own.compared = {now.step, Clock::now()};
  own.calls = 0;
  return is_due;
}

bool Budget::skip_in_silence() {
  if (history_.silent_calls_left == 0) return false;
  --history_.silent_calls_left;
  return true;
}

bool Budget::is_due(const Request& request) {
  if (!job_.options.max_overhead || due_step_ == request.step) return true;
  History& own = history_;
  ++own.calls;
  const bool goes_on = own.compared && own.compared->step <= request.step;
  if ((!request.is_required && goes_on && skip_in_silence()) || !compare(request)) {
    if (request.step != own.saved_step) own.skipped_step = request.step;
    return false;
  }
  due_step_ = request.step;
  return true;
}

void Budget::charge(const Saved& saved) {
  History& own = history_;
  if (!own.compared) return;
  const auto begun = std::exchange(own.compared->time, Clock::now());
  settle(begun);
  const double seconds = seconds_since(begun);
  if (saved.skipped) return pay(seconds);
  if (!own.saved_step) own.earned_until = begun;
  ++own.saves;
  own.saved_step = saved.step;
  own.skipped_step.reset();
  own.unpaid = saved;
  own.unpaid->stall_seconds = seconds;
  own.unpaid->future = nullptr;
}

void Budget::log_interval(const Point& now, Level level) {
  History& own = history_;
  const double interval = expected_cost() / share();
  if (job_.group.rank() != 0 || !own.compared || now.step <= own.compared->step ||
      (interval <= 2 * own.logged_interval && own.logged_interval <= 2 * interval))
    return;
  own.logged_interval = interval;
  const bool is_news = interval > 2 * own.longest_interval;
  if (is_news) own.longest_interval = interval;
  const double pace = Seconds(now.time - own.compared->time).count() /
                      static_cast<double>(now.step - own.compared->step);
  const auto steps = static_cast<int64_t>(std::clamp(std::ceil(interval / pace), 1.0, 1e15));
  job_.options.log(
      steps > 1 && is_news ? level : Level::kInfo,
      fmt::format(
          "a save takes {:.3g} s, so to stay within {:g}% of the time, the interval between "
          "snapshots is about {} ({:.3g} s)",
          expected_cost(), 100 * share(), count_of(steps, "step"), std::max(interval, pace)));
}

void Budget::report_end() const {
  if (!history_.skipped_step || !history_.saved_step) return;
  job_.warn(fmt::format(
      "the run ends at step {}, since max_overhead has skipped the saves up to step {}. Save the "
      "last step with persist=True",
      *history_.saved_step, *history_.skipped_step));
}

}  // namespace shardkeep
