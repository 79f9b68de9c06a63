#include "node/persist_task.h"

#include <thread>

#include "base/text.h"
#include "node/slot_store.h"
#include "node/weights.h"
#include "run/events.h"
#include "store/retrying.h"

namespace shardkeep {
std::shared_ptr<PersistTask> PersistTask::start(std::shared_ptr<Store> store,
                                                const std::vector<SlotView>& slots,
                                                std::shared_ptr<const SharedFile> lock,
                                                std::function<void()> ended) {
  const SlotView& first = slots.at(0);
  const Seconds timeout = first.header.policy.timeout;
  // A rescue that fails is tried again as a whole.
  store = retrying_store(std::move(store),
                         first.status.flags.awaited ? timeout : grace_within(timeout));
  const auto task = std::make_shared<PersistTask>(std::move(store), first.header);
  task->persister_lock_ = std::move(lock);
  task->earlier_failure_ = first.slot->report().message;
  for (const SlotView& slot : slots) task->offer(slot);
  std::thread([task, ended = std::move(ended)] {
    task->run();
    ended();
  }).detach();
  return task;
}

void PersistTask::offer(const SlotView& slot) {
  const MutexLock lock(mutex_);
  const auto is_it = [&](const Part& part) { return part.view.slot == slot.slot; };
  if (verdict_ || std::ranges::any_of(parts_, is_it)) return;
  parts_.push_back({slot, Clock::now()});
  resumed_ = resumed_ || slot.status.stage != Stage::kQueued;
  rescue_ = rescue_ && slot.status.flags.rescue;
  slot.slot->set_writing();
  changed_.notify_all();
}

bool PersistTask::holds(const Slot& slot) {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(
      parts_, [&](const Part& part) { return part.held && part.view.slot.get() == &slot; });
}

void PersistTask::note_progress() { last_progress_ = Clock::now(); }

bool PersistTask::is_over() {
  const MutexLock lock(mutex_);
  const Seconds timeout = header_.policy.timeout;
  if (over_ || Clock::now() - last_progress_.load() <= timeout) return over_;
  std::vector<int> stuck;
  for (const Part& part : parts_) {
    if (part.writing) stuck.push_back(part.view.header.rank);
  }
  std::ranges::sort(stuck);
  Verdict verdict = verdict_.value_or(Verdict());
  verdict.fault = Fault::kTimeout;
  verdict.message =
      fmt::format("writing to {} has made no progress for {:g} s{}", quote(header_.target.run),
                  timeout.count(), stuck.empty() ? "" : ", on " + format_ranks(stuck));
  publish(Stage::kDone, verdict);
  return true;
}

void PersistTask::publish(Stage stage, const Verdict& verdict) {
  if (over_) return;
  if (!verdict_) decided_ = Clock::now();
  verdict_ = verdict;
  over_ = stage == Stage::kDone;
  for (Part& part : parts_) release(part);
}

// Writes the verdict into the slot, and lets go of the slot unless a thread still uses it.
void PersistTask::release(Part& part) {
  if (!verdict_) return;
  part.held = !over_ || part.writing || removing_;
  part.view.slot->set_stage(part.held ? Stage::kDecided : Stage::kDone, verdict_->outcome,
                            {part.began, decided_, verdict_->fault, verdict_->message});
  if (!part.held) part.view.slot = nullptr;
}

void PersistTask::guard() {
  const MutexLock lock(mutex_);
  if (over_) fail(Fault::kTimeout, "its write took too long, and was given up");
}

// A later try writes files of the same names, so the slots are held for as long as `work` takes.
void PersistTask::remove_files(const std::function<void()>& work) {
  MutexLock lock(mutex_);
  if (over_) return;
  removing_ = true;
  lock.unlock();
  capture_any_error(work);  // What is left only takes up room, until retention finds it.
  lock.lock();
  removing_ = false;
  for (Part& part : parts_) release(part);
}

Commitment PersistTask::try_to_commit(bool may_retry, const Guard& guard) {
  return try_commit(*store_, header_.target, ranks(), may_retry, guard,
                    [this](const auto& work) { remove_files(work); });
}

bool PersistTask::is_awaited() {
  const MutexLock lock(mutex_);
  return !over_ && std::ranges::any_of(parts_, [](const Part& part) {
    return part.view.slot->status().flags.awaited;
  });
}

std::vector<int> PersistTask::ranks() {
  const MutexLock lock(mutex_);
  std::vector<int> ranks;
  for (const Part& part : parts_) {
    if (part.started) ranks.push_back(part.view.header.rank);
  }
  return ranks;
}

// Holds a write back to the job's write_rate. That protects training, so it does not apply to a
// rescue, nor to a job that is about to end.
void PersistTask::pace(int64_t bytes) {
  const Seconds time(static_cast<double>(bytes) / static_cast<double>(header_.policy.write_rate));
  const auto is_limited = [](const Part& part) {
    const PersistFlags flags = part.view.slot->status().flags;
    return flags.awaited && !flags.rescue && !flags.hurried;
  };
  MutexLock lock(mutex_);
  const Clock::time_point due = due_ =
      std::max(due_, Clock::now()) + std::chrono::duration_cast<Clock::duration>(time);
  while (!over_ && Clock::now() < due && std::ranges::all_of(parts_, is_limited)) {
    note_progress();
    changed_.wait_for(lock, std::min<Seconds>(due - Clock::now(), Seconds(0.05)));
  }
}

void PersistTask::write(Part& part) {
  const SlotView& view = part.view;
  const bool rescue = view.status.flags.rescue;
  IoOptions io;
  io.progress = [this](int64_t) { note_progress(); };
  // With slots of its own, each rank of the machine has a task to itself.
  const int64_t tasks = view.slot->file() != nullptr ? 1 : header_.local_ranks;
  if (header_.policy.write_rate > 0) io.pace = [=, this](int64_t bytes) { pace(bytes * tasks); };
  const auto before_receipt = [&] {
    // These have lain in memory for a while, and the commit is what the next job will rely on.
    verify_slot(view, io, rescue ? Verified::kAll : Verified::kFrozenFiles);
    check_weights(view);
    guard();
    return non_finite_weight(view);
  };
  auto failure = capture_any_error([&] {
    if (view.status.copy == CopyState::kTorn) {
      std::string cause = view.slot->report().message;
      if (cause.empty()) cause = "its snapshot was not finished";
      void_attempt(*store_, view.header.target, view.header.rank, cause);
      fail(Fault::kIo, "{}", cause);
    }
    write_with_receipt(*store_, view.header.target, header_.policy.retention, view.payload(),
                       rescue, io, before_receipt);
  });
  const MutexLock lock(mutex_);
  note_progress();
  part.failure = std::move(failure);
  part.writing = false;
  if (over_) release(part);
  changed_.notify_all();
}

// Returns when none is being written, or waits to be.
void PersistTask::write_parts() {
  MutexLock lock(mutex_);
  while (!over_) {
    for (Part& part : parts_) {
      if (part.started) continue;
      part.failure = capture_any_error([&] {
        std::thread([self = shared_from_this(), &part] { self->write(part); }).detach();
        part.writing = true;
      });
      part.started = true;
    }
    if (std::ranges::none_of(parts_, &Part::writing)) break;
    changed_.wait(lock);
  }
  const auto failed = std::ranges::find_if(parts_, [](const Part& p) { return !!p.failure; });
  const auto failure = failed == parts_.end() ? std::nullopt : failed->failure;
  const int rank = failure ? failed->view.header.rank : 0;
  lock.unlock();
  guard();
  if (!failure) return;
  // Takes the other ranks' files back. It cannot commit unless the failure was a false alarm.
  ignore_errors([&] { try_to_commit(false, [&] { throw Error(*failure); }); });
  if (header_.target.world_size == 1) throw Error(*failure);
  fail(failure->fault(), "rank {} failed: {}", rank, failure->what());
}

// Returns whether another slot has come.
bool PersistTask::pause(Seconds time) {
  MutexLock lock(mutex_);
  note_progress();
  return changed_.wait_for(lock, std::min(time, header_.policy.timeout / 4),
                           [&]() SK_REQUIRES(mutex_) { return !parts_.back().started; });
}

// Tells the slots if any rank's weights are not finite, so that the snapshot before is rescued too.
PersistTask::Verdict PersistTask::committed(const native::Manifest& manifest, bool by_us) {
  if (by_us) own_commit_ = manifest;
  const MutexLock lock(mutex_);
  for (const Part& part : parts_) {
    if (part.view.slot && !manifest.non_finite.empty())
      part.view.slot->set_finding(part.view.status.serial, {Weights::kNonFiniteElsewhere});
  }
  return {Outcome::kCommitted, by_us};
}

PersistTask::Verdict PersistTask::write_and_commit() {
  const SaveAttempt& target = header_.target;
  const Seconds timeout = header_.policy.timeout;
  write_parts();
  if (target.node_local) {
    store_->sync_folder(target.folder());
    store_->sync_folder(target.run);
    return {Outcome::kSealed};
  }
  for (auto start = Clock::now();;) {
    const bool awaited = is_awaited();
    const Commitment found = try_to_commit(!awaited, [this] { guard(); });
    if (found.manifest) return committed(*found.manifest, found.by_us);
    const Seconds waited = Clock::now() - start;
    if (waited > timeout) {
      fail(Fault::kTimeout, "waited {:g} s for {} to finish writing to {}", timeout.count(),
           found.missing.empty() ? "another node" : format_ranks(found.missing),
           quote(target.folder()));
    }
    // Looks grow rarer with the wait, which they lengthen by about a fiftieth.
    if (pause(awaited ? std::clamp(waited / 50, Seconds(0.001), Seconds(1)) : Seconds(0))) {
      write_parts();
      start = Clock::now();
    } else if (!awaited && !found.missing.empty()) {
      return {Outcome::kWritten, false, Fault::kIo,
              fmt::format("a rank has ended, and {} had not written to {} by then",
                          format_ranks(found.missing), quote(target.folder()))};
    }
  }
}

// The verdict, if the attempt is committed or needless already.
std::optional<PersistTask::Verdict> PersistTask::early_verdict() {
  const SaveAttempt& target = header_.target;
  if (const auto found = native::manifest_if_committed(*store_, target.folder(), target.attempt)) {
    store_->sync_folder(target.folder());
    return committed(*found, false);
  }
  check_admitted(*store_, target);
  return needless_rescue();
}

std::optional<PersistTask::Verdict> PersistTask::needless_rescue() {
  MutexLock lock(mutex_);
  const bool rescue = rescue_;
  lock.unlock();
  if (!rescue || !is_overtaken(*store_, header_.target)) return std::nullopt;
  return Verdict{Outcome::kNeedless, false, Fault::kInvalid, "the run has a later step"};
}

PersistTask::Verdict PersistTask::persist() {
  try {
    if (const auto verdict = early_verdict()) return *verdict;
  } catch (const Error& error) {
    if (error.fault() != Fault::kDisplaced)
      mark_failed(*store_, header_.target, header_.rank, error.what());
    throw;
  }
  return write_and_commit();
}

// Any error may come from the run having been taken over or moved, so that is looked at first.
PersistTask::Verdict PersistTask::verdict_for(const Error& error) {
  const SaveAttempt& target = header_.target;
  const auto displaced = capture_any_error([&] { check_admitted(*store_, target); });
  if (!displaced || displaced->fault() != Fault::kDisplaced) {
    // Another node may have committed a later step, and removed this one as abandoned.
    std::optional<Verdict> needless;
    ignore_errors([&] {
      if (!is_committed(*store_, target)) needless = needless_rescue();
    });
    return needless.value_or(Verdict{Outcome::kFailed, false, error.fault(), error.what()});
  }
  remove_files([&] { discard_displaced(*store_, target); });
  return {Outcome::kNeedless, false, Fault::kDisplaced, displaced->what()};
}

void PersistTask::record_failure(const Verdict& verdict) {
  if ((verdict.outcome != Outcome::kFailed && verdict.fault != Fault::kDisplaced) ||
      verdict.message == earlier_failure_)
    return;
  record_event_briefly(store_, header_.target.run,
                       {EventKind::kFailure, header_.target.step, "not saved: " + verdict.message});
}

void PersistTask::run() {
  Verdict verdict;
  if (const auto failure = capture_any_error([&] { verdict = persist(); })) {
    verdict = verdict_for(*failure);
    record_failure(verdict);
  }
  MutexLock lock(mutex_);
  // A slot that has come since the last look may complete the attempt, in a task of its own.
  if (verdict.outcome == Outcome::kWritten || verdict.outcome == Outcome::kSealed) {
    while (!parts_.empty() && !parts_.back().started) parts_.pop_back();
  }
  if (verdict.outcome == Outcome::kCommitted && (verdict.prunes || resumed_) && !over_) {
    publish(Stage::kDecided, verdict);
    note_progress();
    lock.unlock();
    const auto failure = capture_any_error([&] {
      if (own_commit_) record_commit(*store_, header_.target.run, *own_commit_);
      verdict.message = prune(*store_, header_.target, header_.policy.retention);
    });
    if (failure) verdict.message = failure->what();
    lock.lock();
  }
  publish(Stage::kDone, verdict);
}

}  // namespace shardkeep
