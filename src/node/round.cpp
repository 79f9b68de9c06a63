#include "node/round.h"

#include <thread>

#include "base/text.h"
#include "node/slot_store.h"
#include "node/weights.h"
#include "run/events.h"
#include "store/retrying.h"

namespace shardkeep {
namespace {

std::optional<Error> failure_of(const std::function<void()>& work) {
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return Error(Fault::kIo, error.what());
  }
}

}  // namespace

std::shared_ptr<Round> Round::start(std::shared_ptr<Store> store, const std::vector<Sight>& slots,
                                    std::shared_ptr<const SharedFile> lock,
                                    std::function<void()> ended) {
  const Sight& first = slots.at(0);
  const Seconds timeout = first.label.terms.timeout;
  // A rescue that fails is tried again as a whole.
  store =
      retrying_store(std::move(store), first.status.plea.awaited ? timeout : grace_within(timeout));
  const auto round = std::make_shared<Round>(std::move(store), first.label);
  round->persister_lock_ = std::move(lock);
  round->earlier_failure_ = first.slot->report().message;
  for (const Sight& slot : slots) round->offer(slot);
  std::thread([round, ended = std::move(ended)] {
    round->run();
    ended();
  }).detach();
  return round;
}

void Round::offer(const Sight& slot) {
  const std::scoped_lock lock(mutex_);
  const auto is_it = [&](const Part& part) { return part.sight.slot == slot.slot; };
  if (verdict_ || std::ranges::any_of(parts_, is_it)) return;
  parts_.push_back({slot, Clock::now()});
  resumed_ = resumed_ || slot.status.stage != Stage::kQueued;
  rescue_ = rescue_ && slot.status.plea.rescue;
  slot.slot->set_writing();
  changed_.notify_all();
}

bool Round::holds(const Slot& slot) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(
      parts_, [&](const Part& part) { return part.held && part.sight.slot.get() == &slot; });
}

void Round::moved() { moved_ = Clock::now(); }

bool Round::is_over() {
  const std::scoped_lock lock(mutex_);
  const Seconds timeout = label_.terms.timeout;
  if (over_ || Clock::now() - moved_.load() <= timeout) return over_;
  std::vector<int> stuck;
  for (const Part& part : parts_) {
    if (part.writing) stuck.push_back(part.sight.label.rank);
  }
  std::ranges::sort(stuck);
  Verdict verdict = verdict_.value_or(Verdict());
  verdict.fault = Fault::kTimeout;
  verdict.message =
      fmt::format("writing to {} has made no progress for {:g} s{}", quote(label_.target.run),
                  timeout.count(), stuck.empty() ? "" : ", on " + format_ranks(stuck));
  publish(Stage::kDone, verdict);
  return true;
}

// With the mutex.
void Round::publish(Stage stage, const Verdict& verdict) {
  if (over_) return;
  if (!verdict_) decided_ = Clock::now();
  verdict_ = verdict;
  over_ = stage == Stage::kDone;
  for (Part& part : parts_) release(part);
}

// With the mutex. Tells the slot how things stand, and lets go of it if it is no longer needed.
void Round::release(Part& part) {
  if (!verdict_) return;
  part.held = !over_ || part.writing || removing_;
  part.sight.slot->set_stage(part.held ? Stage::kDecided : Stage::kDone, verdict_->outcome,
                             {part.began, decided_, verdict_->fault, verdict_->message});
  if (!part.held) part.sight.slot = nullptr;
}

void Round::guard() {
  const std::scoped_lock lock(mutex_);
  if (over_) fail(Fault::kTimeout, "its write took too long, and was given up");
}

// A later try writes files of the same names, so the slots are held for as long as `work` takes.
void Round::remove_files(const std::function<void()>& work) {
  std::unique_lock lock(mutex_);
  if (over_) return;
  removing_ = true;
  lock.unlock();
  failure_of(work);  // What is left only takes up room, until retention finds it.
  lock.lock();
  removing_ = false;
  for (Part& part : parts_) release(part);
}

Commitment Round::look_to_commit(bool may_retry, const Guard& guard) {
  return try_commit(*store_, label_.target, ranks(), may_retry, guard,
                    [this](const auto& work) { remove_files(work); });
}

bool Round::is_awaited() {
  const std::scoped_lock lock(mutex_);
  return !over_ && std::ranges::any_of(parts_, [](const Part& part) {
    return part.sight.slot->status().plea.awaited;
  });
}

std::vector<int> Round::ranks() {
  const std::scoped_lock lock(mutex_);
  std::vector<int> ranks;
  for (const Part& part : parts_) {
    if (part.started) ranks.push_back(part.sight.label.rank);
  }
  return ranks;
}

// The cap is for the sake of a job that is training, and so holds only while one waits calmly.
void Round::pace(int64_t bytes) {
  const Seconds time(static_cast<double>(bytes) / static_cast<double>(label_.terms.write_rate));
  const auto is_calm = [](const Part& part) {
    const Plea plea = part.sight.slot->status().plea;
    return plea.awaited && !plea.rescue && !plea.hurried;
  };
  std::unique_lock lock(mutex_);
  const Clock::time_point due = due_ =
      std::max(due_, Clock::now()) + std::chrono::duration_cast<Clock::duration>(time);
  while (!over_ && Clock::now() < due && std::ranges::all_of(parts_, is_calm)) {
    moved();
    changed_.wait_for(lock, std::min<Seconds>(due - Clock::now(), Seconds(0.05)));
  }
}

void Round::write(Part& part) {
  const Sight& sight = part.sight;
  const bool rescue = sight.status.plea.rescue;
  Engine engine;
  engine.progress = [this](int64_t) { moved(); };
  // With slots of its own, each rank of the machine has a round to itself.
  const int64_t rounds = sight.slot->file() != nullptr ? 1 : label_.local_ranks;
  if (label_.terms.write_rate > 0) engine.pace = [=, this](int64_t bytes) { pace(bytes * rounds); };
  const auto before_receipt = [&] {
    // It has lain in memory for a while, and the commit is what the next job will rely on.
    if (rescue) verify_slot(sight, engine);
    check_weights(sight);
    guard();
    return non_finite_weight(sight);
  };
  auto failure = failure_of([&] {
    if (sight.status.snap == Snap::kTorn) {
      std::string cause = sight.slot->report().message;
      if (cause.empty()) cause = "its snapshot was not finished";
      void_attempt(*store_, sight.label.target, sight.label.rank, cause);
      fail(Fault::kIo, "{}", cause);
    }
    write_with_receipt(*store_, sight.label.target, label_.terms.retention,
                       sight.slot->payload(sight.label), rescue, engine, before_receipt);
  });
  const std::scoped_lock lock(mutex_);
  moved();
  part.failure = std::move(failure);
  part.writing = false;
  if (over_) release(part);
  changed_.notify_all();
}

// Returns when none is being written, or waits to be.
void Round::write_parts() {
  std::unique_lock lock(mutex_);
  while (!over_) {
    for (Part& part : parts_) {
      if (part.started) continue;
      part.failure = failure_of([&] {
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
  const int rank = failure ? failed->sight.label.rank : 0;
  lock.unlock();
  guard();
  if (!failure) return;
  // Takes the other ranks' files back. It cannot commit unless the failure was a false alarm.
  quietly([&] { look_to_commit(false, [&] { throw Error(*failure); }); });
  if (label_.target.world_size == 1) throw Error(*failure);
  fail(failure->fault(), "rank {} failed: {}", rank, failure->what());
}

// Returns whether another slot has come.
bool Round::pause(Seconds time) {
  std::unique_lock lock(mutex_);
  moved();
  return changed_.wait_for(lock, std::min(time, label_.terms.timeout / 4),
                           [&] { return !parts_.back().started; });
}

// Tells the slots if any rank's weights are not finite, so that the snapshot before is rescued too.
Round::Verdict Round::committed(const native::Manifest& manifest, bool by_us) {
  if (by_us) own_commit_ = manifest;
  const std::scoped_lock lock(mutex_);
  for (const Part& part : parts_) {
    if (part.sight.slot && !manifest.non_finite.empty())
      part.sight.slot->set_finding(part.sight.status.serial, {Weights::kNonFiniteElsewhere});
  }
  return {Outcome::kCommitted, by_us};
}

Round::Verdict Round::write_and_commit() {
  const Target& target = label_.target;
  const Seconds timeout = label_.terms.timeout;
  write_parts();
  if (target.node_local) {
    store_->sync_folder(target.folder());
    store_->sync_folder(target.run);
    return {Outcome::kSealed};
  }
  for (auto start = Clock::now();;) {
    const bool awaited = is_awaited();
    const Commitment found = look_to_commit(!awaited, [this] { guard(); });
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

// Nothing if there is writing to be done.
std::optional<Round::Verdict> Round::look_ahead() {
  const Target& target = label_.target;
  if (const auto found = native::manifest_if_committed(*store_, target.folder(), target.attempt)) {
    store_->sync_folder(target.folder());
    return committed(*found, false);
  }
  check_admitted(*store_, target);
  return needless_rescue();
}

std::optional<Round::Verdict> Round::needless_rescue() {
  std::unique_lock lock(mutex_);
  const bool rescue = rescue_;
  lock.unlock();
  if (!rescue || !is_overtaken(*store_, label_.target)) return std::nullopt;
  return Verdict{Outcome::kNeedless, false, Fault::kInvalid, "the run has a later step"};
}

Round::Verdict Round::pursue() {
  try {
    if (const auto verdict = look_ahead()) return *verdict;
  } catch (const Error& error) {
    if (error.fault() != Fault::kDisplaced)
      mark_failed(*store_, label_.target, label_.rank, error.what());
    throw;
  }
  return write_and_commit();
}

// Losing the run shows in many ways, such as a folder or a draft that has gone.
Round::Verdict Round::explain(const Error& error) {
  const Target& target = label_.target;
  const auto displaced = failure_of([&] { check_admitted(*store_, target); });
  if (!displaced || displaced->fault() != Fault::kDisplaced) {
    // Another node may have committed a later step, and removed this one as abandoned.
    std::optional<Verdict> needless;
    quietly([&] {
      if (!is_committed(*store_, target)) needless = needless_rescue();
    });
    return needless.value_or(Verdict{Outcome::kFailed, false, error.fault(), error.what()});
  }
  remove_files([&] { discard_displaced(*store_, target); });
  return {Outcome::kNeedless, false, Fault::kDisplaced, displaced->what()};
}

void Round::record_failure(const Verdict& verdict) {
  if ((verdict.outcome != Outcome::kFailed && verdict.fault != Fault::kDisplaced) ||
      verdict.message == earlier_failure_)
    return;
  record_event_briefly(store_, label_.target.run,
                       {EventKind::kFailure, label_.target.step, "not saved: " + verdict.message});
}

void Round::run() {
  Verdict verdict;
  if (const auto failure = failure_of([&] { verdict = pursue(); })) {
    verdict = explain(*failure);
    record_failure(verdict);
  }
  std::unique_lock lock(mutex_);
  // A slot that has come since the last look may complete the attempt, in a round of its own.
  if (verdict.outcome == Outcome::kWritten || verdict.outcome == Outcome::kSealed) {
    while (!parts_.empty() && !parts_.back().started) parts_.pop_back();
  }
  if (verdict.outcome == Outcome::kCommitted && (verdict.prunes || resumed_) && !over_) {
    publish(Stage::kDecided, verdict);
    moved();
    lock.unlock();
    const auto failure = failure_of([&] {
      if (own_commit_) record_commit(*store_, label_.target.run, *own_commit_);
      verdict.message = prune(*store_, label_.target, label_.terms.retention);
    });
    if (failure) verdict.message = failure->what();
    lock.lock();
  }
  publish(Stage::kDone, verdict);
}

}  // namespace shardkeep
