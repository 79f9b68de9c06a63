#include "staging/persist_future.h"

namespace shardkeep {

void await_slots(const Slots& slots, const std::function<bool()>& done,
                 const WaitOptions& wait_options) {
  // A persister keeps its own deadlines, so this one is only for a persister that is gone or
  // frozen.
  const Seconds timeout = std::max(wait_options.timeout, Seconds(5));
  const auto is_moving = [](const std::shared_ptr<Slot>& slot) {
    return slot->status().is_moving();
  };
  for (Heartbeat heartbeat;;) {
    Slots moving;
    std::ranges::copy_if(slots, std::back_inserter(moving), is_moving);
    const std::vector<SlotView> views = look_at(moving);
    const Slot* const next = views.empty() ? nullptr : views.back().slot.get();
    const uint32_t pulse = next != nullptr ? next->pulse() : 0;
    if (done()) return;
    if (wait_options.poll) wait_options.poll();
    if (heartbeat.silence(slots) > timeout) {
      if (moving.empty()) {
        fail(Fault::kTimeout, "a write to storage is stuck, and has made no progress for {:g} s",
             timeout.count());
      }
      const std::string trouble = wait_options.trouble ? wait_options.trouble() : "";
      fail(Fault::kTimeout, "the agent of this machine has made no progress for {:g} s; {}",
           timeout.count(), trouble.empty() ? "see `shardkeep status`" : trouble);
    }
    if (next == nullptr) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    } else if (next->status().stage == views.back().status.stage) {
      next->await_pulse(pulse, Seconds(0.05));
    }
  }
}

PersistFuture::PersistFuture(const SlotView& slot, Clock::time_point asked)
    : step_(slot.header.target.step),
      bytes_(slot.header.bytes()),
      serial_(slot.status.serial),
      asked_(asked),
      slot_(slot.slot) {}

void PersistFuture::refresh() {
  if (!slot_) return;
  const SlotStatus status = slot_->status();
  if (status.serial == serial_ && status.stage < Stage::kDecided) return;
  Report report = slot_->report();
  Result result{status.outcome};
  if (status.serial != serial_) {
    result.outcome = Outcome::kWritten;
    report.message = "another job has taken its slot over";
  }
  if (result.outcome == Outcome::kCommitted || result.outcome == Outcome::kSealed) {
    result.persist_seconds = Seconds(report.decided - report.began).count();
    result.commit_seconds = Seconds(report.decided - asked_).count();
    result.notice = std::move(report.message);
  } else {
    result.failure.emplace(
        report.fault,
        fmt::format("step {} {}: {}", step_,
                    result.outcome == Outcome::kWritten ? "may not be saved" : "was not saved",
                    report.message));
  }
  // A commit stands, whatever becomes of a later look at it.
  const bool stands = result_ && !result_->failure && result.failure;
  if (result.failure || status.stage == Stage::kDone) slot_ = nullptr;
  if (!stands) result_ = std::move(result);
}

std::optional<PersistFuture::Result> PersistFuture::result() {
  const MutexLock lock(mutex_);
  refresh();
  return result_;
}

bool PersistFuture::is_settled() {
  const MutexLock lock(mutex_);
  refresh();
  return !slot_;
}

void PersistFuture::wait(bool settled, const WaitOptions& wait_options) {
  MutexLock lock(mutex_);
  const std::shared_ptr<Slot> slot = slot_;
  lock.unlock();
  if (!slot) return;
  try {
    await_slots(
        {slot}, [&] { return settled ? is_settled() : result().has_value(); }, wait_options);
  } catch (const Error& error) {
    fail(error.fault(), "step {} is not saved yet: {}", step_, error.what());
  }
}

}  // namespace shardkeep
