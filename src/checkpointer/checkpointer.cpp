#include "checkpointer/checkpointer.h"

#include <cmath>

#include "base/text.h"
#include "store/machine.h"
#include "store/retrying.h"

namespace shardkeep {
namespace {

Phase save_phase(int64_t step, const SaveOptions& options) {
  const bool overwrites = options.replace == Replace::kYes;
  return {fmt::format("save {} {} {}", step, options.persist, overwrites),
          fmt::format("the save of step {}{}{}", step, options.persist ? "" : " (persist=False)",
                      overwrites ? " (overwrite=True)" : "")};
}

Phase restore_phase(std::optional<int64_t> step) {
  if (!step) return "restore";
  return {fmt::format("restore {}", *step), fmt::format("the restore of step {}", *step)};
}

}  // namespace

Checkpointer::Checkpointer(const std::shared_ptr<Store>& store, std::shared_ptr<Group> group,
                           CheckpointerOptions options)
    : group_(std::move(group)),
      job_(start_job(store, *group_, std::move(options))),
      pool_(store, job_.options, job_.neighbours) {}

std::shared_ptr<Checkpointer> Checkpointer::open(const std::shared_ptr<Store>& store,
                                                 std::shared_ptr<Group> group,
                                                 CheckpointerOptions options) {
  return {new Checkpointer(store, std::move(group), std::move(options)),
          [owner = process_id()](const Checkpointer* checkpointer) {
            if (process_id() == owner) delete checkpointer;
          }};
}

Checkpointer::~Checkpointer() {
  if (!is_closed_) disown_slots();
}

void Checkpointer::disown_slots() {
  snapshotter_.end_background(false, {});
  replicator_.disown();
  pool_.disown();
}

void Checkpointer::check_open() const {
  if (is_closed_)
    fail(Fault::kInvalid, "the Checkpointer of {} is closed", quote(job_.options.folder));
}

std::optional<Restored> Checkpointer::restore(const Receiver& receiver,
                                              const RestoreOptions& options,
                                              const StateSource& expected_state) {
  check_open();
  const Phase phase = restore_phase(options.step);
  const RetryScope attended(job_.options.io.poll, job_.options.log);
  drain_all_ranks(phase);
  tracker_.restore_begun();
  budget_.reset();
  checked_plan_ = nullptr;
  pool_.take_in(replicator_.hand_over());
  const auto request = [&](const Checkpoint& checkpoint) {
    Request asked = receiver.request(checkpoint);
    if (const auto& device = asked.state->device()) pool_.use_device(*device);
    return asked;
  };
  auto restored = Restorer(job_, *commit_, lease_, tracker_, persister_, recovery_, steps_,
                           continuity_, options, phase)
                      .run({request, receiver.accept});
  tracker_.restore_finished(restored && restored->is_finite);
  if (expected_state) snapshotter_.prepare(expected_state, !restored, phase);
  return restored;
}

bool Checkpointer::is_due(Budget::Request request) {
  if (!job_.options.max_overhead) return true;
  check_open();
  request.is_urgent =
      request.is_urgent || pending_.review() || snapshotter_.has_failure() || commit_->has_failed();
  request.is_busy = [this] { return replicator_.is_copying() || !pool_.has_room(); };
  return budget_.is_due(request);
}

Saved Checkpointer::save(int64_t step, const StateSource& source, const SaveOptions& given) {
  check_open();
  const auto start = Clock::now();
  const RetryScope attended(job_.options.io.poll, job_.options.log);
  SaveOptions options = given;
  const Phase phase = save_phase(step, options);
  Saved saved{.step = step};
  SavePlanner::Result agreed;
  budget_.begin_save();
  try {
    pool_.end_preallocation(false, job_.options.io);
    saved.setup_seconds = seconds_since(start);
    snapshotter_.end_background(true, job_.options.io);
    SaveProposal own{.fingerprint = fingerprint()};
    own.problem = capture_error([&] {
      own.flags = prepare_save(step, options, saved);
      own.state = &source();
    });
    const auto described = Clock::now();
    agreed = planner_.agree_on(own, job_.group, phase, job_.options.io);
    const bool is_first_plan = !checked_plan_;
    attend_to_earlier_saves(agreed, phase, saved);
    saved.stop = options.stop = static_cast<bool>(agreed.flags.stops);
    options.persist = options.persist || saved.stop;
    saved.skipped = !agreed.local_plan || !admit(agreed, step, options, phase);
    if (is_first_plan) saved.setup_seconds += seconds_since(described);
  } catch (const Error&) {
    throw;
  } catch (...) {
    // An interrupt, on this rank alone. The others may have gone on, and would wait for it.
    replicator_.sit_out();
    if (options.persist && job_.group.size() > 1 && lease_.is_held()) {
      void_attempt(*job_.store, new_attempt(step, options), job_.group.rank(),
                   "its save was interrupted");
    }
    throw;
  }
  const auto copy = [&] {
    if (!saved.skipped)
      snapshotter_.take(agreed, new_attempt(step, options), options, start, saved);
    if (saved.stop) pool_.hurry();
  };
  if (saved.stop && !commit_->agents_commit()) {  // No later save will make the commit.
    run_collectively(job_.group, phase, copy);
    drain_all_ranks(phase);
  } else {
    copy();
  }
  saved.stall_seconds = seconds_since(start);
  reporter_.report(saved, options);
  budget_.charge(saved);
  return saved;
}

// This rank's part before the ranks agree on a save. It waits for a free slot, unless it may skip.
SaveFlags Checkpointer::prepare_save(int64_t step, const SaveOptions& options, Saved& saved) {
  if (step < 0) fail(Fault::kInvalid, "a step cannot be negative, as {} is", step);
  snapshotter_.raise_failure();
  const bool may_skip = options.skip_if_busy && !options.persist;
  const bool has_torn_save = snapshotter_.has_torn_save();
  SaveFlags flags{.has_failure = pending_.review() || has_torn_save || commit_->has_failed(),
                  .wants_to_skip = may_skip && replicator_.is_copying(),
                  .stops = options.stop,
                  .replicas_behind = replicator_.is_behind(),
                  .no_commit_due = !commit_->is_commit_due(),
                  .persists = options.persist || options.stop,
                  .has_diverged = has_diverged()};
  if (options.stop) pool_.hurry();
  if (flags.has_failure || pool_.has_room()) return flags;
  flags.wants_to_skip = may_skip;
  if (may_skip) return flags;
  const auto start = Clock::now();
  pool_.await_room();
  saved.wait_seconds = seconds_since(start);
  flags.has_failure = pending_.review();
  return flags;
}

// Does together what any rank has reported of the saves before this one.
void Checkpointer::attend_to_earlier_saves(const SavePlanner::Result& agreed, const Phase& phase,
                                           Saved& saved) {
  const SaveFlags& any = agreed.flags;
  if (any.has_failure) {
    drain_all_ranks(phase);  // It raises that failure.
    fail(Fault::kIo, "an earlier save has failed");
  }
  if (agreed.fingerprints_differ) realign(phase);
  if (any.has_diverged) handle_divergence(phase);
  if (!any.no_commit_due) commit_->start_commits(lease_.generation(), phase);
  if (!any.replicas_behind || !agreed.local_plan) return;
  const auto start = Clock::now();
  replicator_.catch_up(phase);
  saved.wait_seconds += seconds_since(start);
}

// Fails unless `step` may be saved. Returns false if the job is to stop at a step that is committed
// already.
bool Checkpointer::admit(const SavePlanner::Result& agreed, int64_t step, SaveOptions& options,
                         const Phase& phase) {
  if (!lease_.is_held()) {
    steps_.forget();
    recovery_.take_over(phase);
  }
  lease_.require_writable(phase);
  if (!steps_.is_ahead(step)) {
    drain_all_ranks(phase);
    const auto& newest = tracker_.newest();
    // A later step that is only in memory would otherwise give way to this earlier one.
    if (newest && newest->target.step > step) persister_.persist_newest(phase);
    // What the user saved to memory may be saved again, whether or not an agent has rescued it.
    if (newest && newest->target.step == step && !newest->is_requested &&
        lease_.is_own(newest->target.attempt.job)) {
      options.replace = Replace::kYes;
    }
    steps_.read(phase);
    if (options.stop && step == steps_.highest() && options.replace == Replace::kNo) return false;
    steps_.check(step, options.replace);
  }
  check_layout(agreed, step, phase);
  steps_.make_way(step, phase);
  steps_.note(step);
  return true;
}

void Checkpointer::check_layout(const SavePlanner::Result& agreed, int64_t step,
                                const Phase& phase) {
  if (agreed.local_plan == checked_plan_) return;
  try {
    continuity_.check(agreed.local_plan->bound.plan.index, *agreed.state, phase);
  } catch (const Error& error) {
    job_.record({EventKind::kFailure, step, fmt::format("not saved: {}", error.what())});
    throw;
  }
  snapshotter_.set_layout(agreed);
  checked_plan_ = agreed.local_plan;
}

SaveAttempt Checkpointer::new_attempt(int64_t step, const SaveOptions& options) {
  SaveAttempt target{.step = step,
                     .world_size = job_.group.size(),
                     .replace = options.replace,
                     .metrics = options.metrics,
                     .guide = job_.options.guide};
  std::erase_if(target.metrics, [](const auto& metric) { return !std::isfinite(metric.second); });
  return lease_.new_attempt(std::move(target));
}

bool Checkpointer::has_turned_non_finite() {
  check_open();
  const Phase phase("has_turned_non_finite", "the check of the last save's weights");
  run_collectively(job_.group, phase, [&] { snapshotter_.end_background(true, job_.options.io); });
  handle_divergence(phase);
  return tracker_.has_turned_non_finite();
}

bool Checkpointer::agree_to_stop(bool asked) {
  check_open();
  return on_any_rank(job_.group, "preempted()", asked);
}

void Checkpointer::wait(PersistFuture& future) const {
  future.wait(false, pool_.wait_options());
  if (const auto result = future.result(); result && result->failure) {
    future.set_raised();
    throw Error(*result->failure);
  }
}

void Checkpointer::wait(const Saved& saved) const {
  const auto failure = saved.overlap ? saved.overlap->await(job_.options.io) : std::nullopt;
  if (saved.future) return wait(*saved.future);
  if (!failure) return;
  saved.overlap->set_raised();
  throw Error(*failure);
}

void Checkpointer::wait() {
  drain();
  if (job_.group.size() > 1)
    return;  // All ranks hear of the rest together, in the next collective.
  snapshotter_.raise_failure();
  if (!is_closed_ && snapshotter_.end_divergence_check() && has_diverged())
    handle_divergence("wait");
}

// Waits for this rank's saves, and raises the failures of the persistent ones.
void Checkpointer::drain() {
  snapshotter_.end_overlap(job_.options.io);
  replicator_.await();
  pending_.drain(pool_.wait_options());
}

// Leaves nothing in flight on any rank, and raises on all ranks what has failed on any.
void Checkpointer::drain_all_ranks(const Phase& phase) {
  const auto problem = capture_error([&] {
    snapshotter_.end_background(false, job_.options.io);
    drain();
    snapshotter_.raise_failure();
  });
  if (!same_on_all_ranks(job_.group, phase, fingerprint(), problem)) realign(phase);
  commit_->finish_commits(lease_.generation(), phase);
}

// What the ranks count on having in common. It differs after a call was interrupted, or a snapshot
// failed, on only some of them. `realign` then makes it the same again.
std::string Checkpointer::fingerprint() const {
  return fmt::format("{} {} {}", lease_.fingerprint(), steps_.highest(), tracker_.fingerprint());
}

void Checkpointer::realign(const Phase& phase) {
  lease_.realign(phase);
  steps_.forget();
  tracker_.realign(phase);
}

std::vector<SlotView> Checkpointer::newest_slots() const {
  const auto& newest = tracker_.newest();
  return newest ? complete_slots_of(pool_.own(), newest->target.attempt) : std::vector<SlotView>();
}

// Whether this rank knows that the newest snapshot is not finite, and the job does not yet.
bool Checkpointer::has_diverged() const {
  const auto& newest = tracker_.newest();
  return newest && !newest->is_non_finite && has_non_finite(pool_.own(), newest->target.attempt);
}

// The next snapshot takes the slot of the one before the newest. If that is the last with finite
// weights, and is only in memory, it goes to storage first.
void Checkpointer::handle_divergence(const Phase& phase) {
  const auto& newest = tracker_.newest();
  if (!newest || newest->is_non_finite) return;
  const auto weight = find_non_finite_weight(job_.group, newest_slots(), phase);
  if (!weight) return;
  // Retention would take a step that is sealed, and not yet committed, for an abandoned one.
  if (!commit_->agents_commit()) drain_all_ranks(phase);
  if (!newest) return;
  const bool is_first = !tracker_.previous() || !tracker_.previous()->is_non_finite;
  if (is_first) persister_.rescue_previous(phase);
  tracker_.found_non_finite();
  if (!is_first) return;
  const std::string message = fmt::format(
      "step {} has NaN or Inf in {}. Such steps are saved, but take no finite step's place, and "
      "restore() goes back to the newest finite one",
      newest->target.step, weight->empty() ? "its weights" : quote(*weight));
  job_.record({EventKind::kNonFinite, newest->target.step, message});
  job_.warn(message);
}

void Checkpointer::close() {
  if (is_closed_) return;
  const Phase phase = "close";
  const RetryScope attended(job_.options.io.poll, job_.options.log);
  bool is_unsaved = false;
  try {
    drain_all_ranks(phase);
    handle_divergence(phase);
    persister_.persist_newest(phase);
    is_unsaved =
        on_any_rank(job_.group, phase, std::ranges::any_of(newest_slots(), &SlotView::is_refused));
  } catch (const Error&) {
    abandon();  // What is in the slots may yet be rescued.
    throw;
  }
  budget_.report_end();
  if (is_unsaved || (tracker_.has_inheritance() && !tracker_.newest())) {
    abandon();
  } else {
    is_closed_ = true;
    replicator_.free_all();
    replicator_.disown();
    pool_.free_all();
    lease_.end();
  }
  // So that no rank starts the next job while another still has this one's slots or lock.
  ignore_errors([&] { agree(job_.group, phase, {}); });
}

void Checkpointer::abandon() {
  if (std::exchange(is_closed_, true)) return;
  disown_slots();
  const auto leave = [&] {
    pool_.leave();
    lease_.drop();
  };
  try {
    if (const auto problem = capture_error([&] { wait(); }))
      job_.options.log(Level::kWarning, problem->what());
  } catch (...) {
    leave();
    throw;
  }
  leave();
}

}  // namespace shardkeep
