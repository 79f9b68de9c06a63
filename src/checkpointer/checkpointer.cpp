#include "checkpointer/checkpointer.h"

#include <cmath>

#include "checkpointer/preallocate.h"
#include "recovery/snapshot_persister.h"
#include "save/snapshot.h"
#include "staging/inventory.h"
#include "store/machine.h"

namespace shardkeep {
namespace {

std::shared_ptr<Overlap> finish_in_background(Rank& rank, const std::shared_ptr<Snapshot>& copy,
                                              const Watch& watch) {
  const auto finish = [&rank, copy, watch] {
    std::optional<Error> failure;
    try {
      copy->finish(rank.options.io.threads, watch);
    } catch (const Error& error) {
      failure = error;
    } catch (const std::exception& error) {
      failure.emplace(Fault::kIo, error.what());
    }
    rank.pool.poke();
    if (failure) fail(failure->fault(), "step {} was not saved: {}", copy->step(), failure->what());
  };
  try {
    return std::make_shared<Overlap>(rank.background.run(finish));
  } catch (const std::system_error&) {  // Out of threads.
    copy->finish(rank.options.io.threads);
    return nullptr;
  }
}

}  // namespace

Checkpointer::Checkpointer(const std::shared_ptr<Store>& store, std::shared_ptr<Group> group,
                           CheckpointerOptions options)
    : rank_(make_rank(store, std::move(group), std::move(options))),
      reporter_(rank_->options, rank_->group->rank() == 0) {}

std::shared_ptr<Checkpointer> Checkpointer::open(const std::shared_ptr<Store>& store,
                                                 std::shared_ptr<Group> group,
                                                 CheckpointerOptions options) {
  return {new Checkpointer(store, std::move(group), std::move(options)),
          [owner = process_id()](const Checkpointer* checkpointer) {
            if (process_id() == owner) delete checkpointer;
          }};
}

Checkpointer::~Checkpointer() {
  if (!closed_) {
    end_background(false, {});
    rank_->replicator.disown();
    rank_->pool.disown();
  }
}

void Checkpointer::check_open() const {
  if (closed_)
    fail(Fault::kInvalid, "the Checkpointer of {} is closed", quote(rank_->options.folder));
}

std::optional<Restored> Checkpointer::restore(const Receiver& receiver,
                                              const RestoreOptions& options,
                                              const StateSource& expected_state) {
  check_open();
  const std::string phase =
      options.step ? fmt::format("the restore of step {}", *options.step) : "restore";
  const RetryScope attended(rank_->options.io.poll, rank_->options.log);
  settle(phase);
  before_newest_.reset();
  checked_ = nullptr;
  rank_->pool.take_in(rank_->replicator.hand_over());
  Device::Pinner pin;
  const auto request = [&](const Checkpoint& checkpoint) {
    Request asked = receiver.request(checkpoint);
    if (const auto& device = asked.state->device()) pin = device->pinner();
    return asked;
  };
  auto restored = shardkeep::restore(*rank_, {request, receiver.accept}, options, phase);
  has_been_finite_ = restored && restored->is_finite;
  if (expected_state) reserve_slots(*rank_, expected_state, std::move(pin), phase);
  return restored;
}

void Checkpointer::end_overlap(const IoOptions& io) {
  if (!overlapped_) return;
  const Saved saved = *overlapped_;
  const auto failure = saved.overlap->await(io);
  overlapped_.reset();
  if (!failure) return;
  if (saved.future) {
    doomed_ = saved.future;
  } else if (!saved.overlap->is_raised() || rank_->group->size() > 1) {
    snapshot_failure_ = failure;
  }
  rank_->set_newest(before_newest_);
}

// Afterwards this thread has the slots to itself.
void Checkpointer::end_background(bool keeps_reserving, const IoOptions& io) {
  rank_->pool.end_reserving(!keeps_reserving, io);
  end_overlap(io);
  divergence_.finish(rank_->options.io.threads);
}

// This rank's part before the ranks agree on a save.
void Checkpointer::prepare(int64_t step, const SaveOptions& options, SaveFlags& flags,
                           Saved& saved) {
  if (step < 0) fail(Fault::kInvalid, "a step cannot be negative, as {} is", step);
  if (const auto failure = std::exchange(snapshot_failure_, std::nullopt)) throw Error(*failure);
  const bool may_skip = options.skip_if_busy && !options.persist;
  const bool is_doomed = doomed_ && !doomed_->is_raised();
  flags = {rank_->pending.review() || is_doomed || rank_->committer.has_failed(),
           may_skip && rank_->replicator.is_copying(),
           options.stop,
           rank_->replicator.is_behind(),
           !rank_->committer.is_due(),
           options.persist || options.stop,
           has_diverged()};
  if (options.stop) rank_->pool.hurry();
  if (flags.objection || rank_->pool.has_room()) return;
  flags.busy = may_skip;
  if (flags.busy) return;
  const auto start = Clock::now();
  rank_->pool.await_room();
  saved.wait_seconds = seconds_since(start);
  flags.objection = rank_->pending.review();
}

// What the ranks have to do together for the saves before this one.
void Checkpointer::catch_up(const SavePlanner::Result& agreed, const std::string& phase,
                            Saved& saved) {
  if (!agreed.flags.unsealed) rank_->committer.advance(rank_->lease.generation(), phase);
  if (!agreed.flags.copying || !agreed.local_plan) return;
  const auto start = Clock::now();
  rank_->replicator.catch_up(phase);
  saved.wait_seconds += seconds_since(start);
}

void Checkpointer::check_layout(const SavePlanner::Result& agreed, int64_t step,
                                const std::string& phase) {
  if (agreed.local_plan == checked_) return;
  try {
    rank_->continuity.check(agreed.local_plan->bound.plan.index, *agreed.state, phase);
  } catch (const Error& error) {
    rank_->record({EventKind::kFailure, step, fmt::format("not saved: {}", error.what())});
    throw;
  }
  weights_ = weight_ranges(*agreed.local_plan, *agreed.state);
  checked_ = agreed.local_plan;
}

// Fails unless `step` may be saved. False if the job is to stop at a step that is committed
// already.
bool Checkpointer::admit(const SavePlanner::Result& agreed, int64_t step, SaveOptions& options,
                         const std::string& phase) {
  Rank& rank = *rank_;
  const std::string& run = rank.options.folder;
  if (!rank.lease.is_claimed()) take_over(rank, phase);
  rank.lease.require_writable(phase);
  if (!rank.steps.is_ahead(step)) {
    settle(phase);
    const auto& newest = rank.newest;
    // A later step that is only in memory would otherwise give way to this earlier one.
    if (newest && newest->target.step > step) persist_newest(*rank_, phase);
    // What the user saved to memory may be saved again, whether or not an agent has rescued it.
    if (newest && newest->target.step == step && !newest->requested &&
        rank.lease.is_own({newest->target.attempt.job, {}})) {
      options.replace = Replace::kYes;
    }
    rank.steps.read(*rank.store, run, *rank.group, phase);
    if (options.stop && step == rank.steps.highest() && options.replace == Replace::kNo)
      return false;
    rank.steps.check(run, step, options.replace);
  }
  check_layout(agreed, step, phase);
  rank.steps.make_way(*rank.store, run, step, rank.domain.leads, *rank.group, phase);
  rank.steps.note(step);
  return true;
}

Saved Checkpointer::save(int64_t step, const StateSource& source, const SaveOptions& given) {
  check_open();
  const auto start = Clock::now();
  const RetryScope attended(rank_->options.io.poll, rank_->options.log);
  SaveOptions options = given;
  const std::string phase =
      fmt::format("the save of step {}{}{}", step, options.persist ? "" : " (persist=False)",
                  options.replace == Replace::kYes ? " (overwrite=True)" : "");
  Saved saved;
  saved.step = step;
  SaveFlags flags;
  const auto prepared = [&]() -> const State& {
    prepare(step, options, flags, saved);
    return source();
  };
  SavePlanner::Result agreed;
  try {
    end_background(true, rank_->options.io);
    agreed = planner_.reach(*rank_->group, phase, prepared, rank_->options.io, flags, history());
    if (agreed.flags.objection) {
      settle(phase);
      fail(Fault::kIo, "an earlier save has failed");
    }
    if (agreed.histories_differ) realign(phase);
    if (agreed.flags.diverged) face_divergence(phase);
    catch_up(agreed, phase, saved);
    saved.stop = options.stop = agreed.flags.stop;
    options.persist = options.persist || saved.stop;
    saved.skipped = !agreed.local_plan || !admit(agreed, step, options, phase);
  } catch (const Error&) {
    throw;
  } catch (...) {
    // An interrupt, on this rank alone. The others may have gone on, and would wait for it.
    rank_->replicator.sit_out();
    if (options.persist && rank_->group->size() > 1 && rank_->lease.is_claimed()) {
      void_attempt(*rank_->store, next_target(step, options), rank_->group->rank(),
                   "its save was interrupted");
    }
    throw;
  }
  const auto copy = [&] {
    if (!saved.skipped) snapshot(agreed, options, start, saved);
    if (saved.stop) rank_->pool.hurry();
  };
  if (saved.stop && rank_->domain.is_one_of_many()) {  // No later save will establish the commit.
    run_collectively(*rank_->group, phase, copy);
    settle(phase);
  } else {
    copy();
  }
  saved.stall_seconds = seconds_since(start);
  reporter_.report(saved, options);
  return saved;
}

SaveAttempt Checkpointer::next_target(int64_t step, const SaveOptions& options) {
  SaveAttempt target{rank_->options.folder,
                     rank_->lease.next_attempt(),
                     step,
                     rank_->group->size(),
                     options.replace,
                     options.metrics,
                     rank_->options.guide,
                     rank_->domain.is_one_of_many(),
                     rank_->options.mount};
  std::erase_if(target.metrics, [](const auto& metric) { return !std::isfinite(metric.second); });
  return target;
}

void Checkpointer::snapshot(const SavePlanner::Result& agreed, const SaveOptions& options,
                            Clock::time_point start, Saved& saved) {
  Rank& rank = *rank_;
  const SaveAttempt target = next_target(saved.step, options);
  bool labelled = false;  // From then on, the slot speaks for itself.
  const auto give_up = [&](std::string_view cause) {
    rank.replicator.start(std::nullopt, rank.pool.node());
    // The other ranks have gone on. They hear of it through storage, or at the next collective.
    if (options.persist) {
      if (!labelled) void_attempt(*rank.store, target, rank.group->rank(), cause);
    } else if (rank.group->size() > 1) {
      snapshot_failure_.emplace(Fault::kIo,
                                fmt::format("step {} was not saved: {}", saved.step, cause));
    }
  };
  before_newest_ = rank.newest;
  has_been_finite_ = has_been_finite_ || (rank.newest && !rank.newest->is_non_finite);
  try {
    const auto& device = agreed.state->device();
    const int threads = rank.options.io.threads;
    SlotHeader header{target, rank.group->rank(), rank.pool.local_ranks(), rank.options.policy};
    header.weights = weights_;
    const auto copy =
        std::make_shared<Snapshot>(agreed.local_plan, *agreed.state, std::move(header));
    const auto slot =
        rank.pool.take(copy->slot_size(), saved.wait_seconds, device ? device->pinner() : nullptr);
    const auto begun = Clock::now();
    const SlotView view = copy->begin(
        slot, options.persist ? std::optional(PersistFlags{.awaited = true}) : std::nullopt);
    labelled = true;
    if (options.overlap && !options.stop && copy->copy_undeferrable(threads)) {
      saved.overlap = finish_in_background(rank, copy, options.overlap);
      const std::scoped_lock lock(mutex_);
      last_overlap_ = saved.overlap;
    } else {
      copy->finish(threads);
    }
    saved.snapshot_seconds = seconds_since(begun);
    if (options.persist) {
      rank.pending.add(saved.future = rank.pool.track(view, start));
      rank.committer.expect(saved.future);
    }
    if (saved.overlap) overlapped_ = saved;
    saved.bytes = slot->payload(view.header).bytes();
    divergence_.start(rank.background, view);
    rank.replicator.start(view, rank.pool.node());
  } catch (const Error& error) {
    give_up(error.what());
    throw;
  } catch (const std::bad_alloc&) {
    give_up("out of memory");
    fail(Fault::kIo, "step {} was not saved: out of memory", saved.step);
  } catch (...) {
    give_up("its save was interrupted");
    throw;
  }
  rank.set_newest(Rank::Newest{target, options.persist});
}

bool Checkpointer::has_turned_non_finite() {
  check_open();
  const std::string phase = "the check of the last save's weights";
  run_collectively(*rank_->group, phase, [&] { end_background(true, rank_->options.io); });
  face_divergence(phase);
  const auto& newest = rank_->newest;
  return has_been_finite_ && newest && newest->is_non_finite;
}

bool Checkpointer::agree_to_stop(bool asked) {
  check_open();
  return agree(*rank_->group, "preempted()", std::nullopt, {asked})[0] != 0;
}

void Checkpointer::wait(PersistFuture& future) const {
  future.wait(false, rank_->pool.wait_options());
  if (const auto result = future.result(); result && result->failure) {
    future.set_raised();
    throw Error(*result->failure);
  }
}

void Checkpointer::wait(const Saved& saved) const {
  const auto failure = saved.overlap ? saved.overlap->await(rank_->options.io) : std::nullopt;
  if (saved.future) return wait(*saved.future);
  if (!failure) return;
  saved.overlap->set_raised();
  throw Error(*failure);
}

void Checkpointer::await_snapshot() const {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Overlap> overlap = last_overlap_;
  lock.unlock();
  if (overlap) overlap->hold_up_training(rank_->options.io);
}

void Checkpointer::await_slots() { rank_->pool.end_reserving(false, rank_->options.io); }

void Checkpointer::drain() {
  end_overlap(rank_->options.io);
  rank_->replicator.await();
  rank_->pending.drain(rank_->pool.wait_options());
}

void Checkpointer::wait() {
  drain();
  if (rank_->group->size() > 1) return;  // They all hear of it together, in the next collective.
  if (const auto failure = std::exchange(snapshot_failure_, std::nullopt)) throw Error(*failure);
  if (!closed_ && divergence_.finish(rank_->options.io.threads) && has_diverged())
    face_divergence("wait");
}

std::string Checkpointer::history() const {
  const auto& newest = rank_->newest;
  return fmt::format("{} {} {}", rank_->lease.history(), rank_->steps.highest(),
                     newest ? newest->target.attempt.text() + (newest->requested ? "!" : "") : "");
}

// For when a call was interrupted, or a snapshot failed, on only some of the ranks.
void Checkpointer::realign(const std::string& phase) {
  Rank& rank = *rank_;
  rank.lease.realign(phase);
  rank.steps.forget();
  const auto name_of = [](const std::optional<Rank::Newest>& snapshot) {
    return snapshot ? fmt::format("<{}>", snapshot->target.attempt.text()) : "<>";
  };
  const auto offers =
      gather_distinct(*rank.group, name_of(rank.newest) + name_of(before_newest_), phase);
  const auto all_have = [&](const std::optional<Rank::Newest>& snapshot) {
    return snapshot && std::ranges::all_of(offers, [&](const Collapsed& offer) {
             return offer.bytes.find(name_of(snapshot)) != std::string::npos;
           });
  };
  const std::optional<Rank::Newest> last = rank.newest;
  const bool drops = last && !all_have(last);
  if (drops) rank.set_newest(all_have(before_newest_) ? before_newest_ : std::nullopt);
  before_newest_.reset();
  const Votes votes =
      agree(*rank.group, phase, std::nullopt, {rank.newest && !rank.newest->requested});
  if (rank.newest) rank.newest->requested = votes[0] == 0;
  if (drops && !last->requested) {
    rank.options.log(Level::kWarning,
                     fmt::format("step {} is dropped from memory, since not every rank has it",
                                 last->target.step));
  }
}

// Leaves nothing in flight on any rank, and raises on all ranks what has failed on any.
void Checkpointer::settle(const std::string& phase) {
  Group& group = *rank_->group;
  const auto problem = capture_error([&] {
    end_background(false, rank_->options.io);
    drain();
    if (const auto failure = std::exchange(snapshot_failure_, std::nullopt)) throw Error(*failure);
  });
  if (agree(group, phase, problem, {sameness_vote(group, history())})[0] != 0) realign(phase);
  rank_->committer.finish(rank_->lease.generation(), phase);
}

// Whether this rank knows that the newest snapshot is not finite, and the job does not yet.
bool Checkpointer::has_diverged() const {
  const auto& newest = rank_->newest;
  if (!newest || newest->is_non_finite) return false;
  return std::ranges::any_of(rank_->pool.own(), [&](const std::shared_ptr<Slot>& slot) {
    return slot->finding(slot->status().serial).is_non_finite() &&
           !complete_slots_of({slot}, newest->target.attempt).empty();
  });
}

// The next snapshot takes the slot of the one before the newest. If that is the last with finite
// weights, and is only in memory, it goes to storage first.
void Checkpointer::face_divergence(const std::string& phase) {
  Rank& rank = *rank_;
  if (!rank.newest || rank.newest->is_non_finite) return;
  std::string weight = has_diverged() ? "its weights" : "";
  for (const SlotView& view : complete_slots_of(rank.pool.own(), rank.newest->target.attempt)) {
    if (const std::string name = non_finite_weight(view); !name.empty()) weight = quote(name);
  }
  for (Collapsed& sent : gather_distinct(*rank.group, weight, phase)) {
    if (sent.bytes.starts_with('\'') || weight.empty()) weight = std::move(sent.bytes);
  }
  if (weight.empty()) return;
  // Retention would take a step that is sealed, and not yet committed, for an abandoned one.
  if (rank.domain.is_one_of_many()) settle(phase);
  if (!rank.newest) return;
  const bool is_news = !before_newest_ || !before_newest_->is_non_finite;
  if (is_news && before_newest_) rescue_if_in_memory(rank, *before_newest_, phase);
  rank.newest->is_non_finite = true;
  if (!is_news) return;
  const std::string message = fmt::format(
      "step {} has NaN or Inf in {}. Such steps are saved, but take no finite step's place, and "
      "restore() goes back to the newest finite one",
      rank.newest->target.step, weight);
  rank.record({EventKind::kNonFinite, rank.newest->target.step, message});
  if (rank.group->rank() == 0) rank.options.log(Level::kWarning, message);
}

void Checkpointer::close() {
  if (closed_) return;
  const std::string phase = "close";
  const RetryScope attended(rank_->options.io.poll, rank_->options.log);
  bool is_unsaved = false;
  try {
    settle(phase);
    face_divergence(phase);
    persist_newest(*rank_, phase);
    is_unsaved = agree(*rank_->group, phase, std::nullopt, {has_failed_newest(*rank_)})[0] != 0;
  } catch (const Error&) {
    abandon();  // What is in the slots may yet be rescued.
    throw;
  }
  if (is_unsaved || (rank_->holds_inheritance && !rank_->newest)) {
    abandon();
  } else {
    closed_ = true;
    rank_->replicator.free_all();
    rank_->replicator.disown();
    rank_->pool.free_all();
    rank_->lease.end();
  }
  // So that no rank starts the next job while another still has this one's things.
  ignore_errors([&] { agree(*rank_->group, phase, std::nullopt); });
}

void Checkpointer::abandon() {
  if (std::exchange(closed_, true)) return;
  end_background(false, {});
  rank_->replicator.disown();
  rank_->pool.disown();
  const auto leave = [&] {
    rank_->pool.leave();
    rank_->lease.drop();
  };
  try {
    if (const auto problem = capture_error([&] { wait(); })) {
      rank_->options.log(Level::kWarning, problem->what());
    }
  } catch (...) {
    leave();
    throw;
  }
  leave();
}

}  // namespace shardkeep
