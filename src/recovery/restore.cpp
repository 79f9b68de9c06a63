#include "recovery/restore.h"

#include <deque>

#include "base/text.h"
#include "native/reader.h"
#include "recovery/choice.h"
#include "recovery/crash_recovery.h"
#include "recovery/snapshot_persister.h"
#include "run/quarantine.h"
#include "staging/locator.h"

namespace shardkeep {
namespace {

void insist(const std::optional<Error>& rescue_failure) {
  if (!rescue_failure) return;
  fail(rescue_failure->fault(),
       "{}\nAn earlier job has left that step in memory, and it has to reach storage before this "
       "one can go on. Fix that, or give the step up with `shardkeep clean --force` on each "
       "machine",
       rescue_failure->what());
}

// For a job that will not go on from what the one before has left in memory.
void persist_inheritance(CrashRecovery& recovery) {
  insist(recovery.settle({}, true));
  if (recovery.has_non_finite()) insist(recovery.settle_finite(true));
}

std::string describe_job(const Rank& rank) {
  return fmt::format("{} and {}", count_of(rank.group->size(), "rank"),
                     rank.options.policy.retention.text());
}

class Restorer {
 public:
  Restorer(Rank& rank, const Receiver& receiver, const RestoreOptions& options,
           const std::string& phase)
      : rank_(rank),
        group_(*rank.group),
        store_(*rank.store),
        run_(rank.options.folder),
        receiver_(receiver),
        options_(options),
        phase_(phase),
        recovery_(rank, phase),
        wanted_{options.step, {}} {}

  std::optional<Restored> run() {
    for (bool first = true;; first = false) {
      prepare(first);
      const auto candidate = choose();
      if (!candidate) return finish_as_new();
      if (!options_.step) hold(*candidate);
      if (auto restored = try_load(*candidate)) {
        finish(*candidate, *restored);
        return restored;
      }
    }
  }

 private:
  std::string folder_of(int64_t step) const {
    return join_path(run_, native::step_folder_name(step));
  }

  void warn(const std::string& message) const {
    if (group_.rank() != 0) return;
    rank_.record({EventKind::kFallback, {}, message});
    rank_.options.log(Level::kWarning, message);
  }

  // A step that is not finite is kept, but the job needs the one before it.
  void settle_non_finite() {
    if (!recovery_.is_foreign() || !recovery_.has_non_finite()) return;
    if (const auto failure = recovery_.settle({}, true)) warn(failure->what());
    insist(recovery_.settle_finite(false));
  }

  // After this, all that can be restored is in every rank's reach, and no later step can appear.
  void prepare(bool first) {
    const HeldAttempt* const newest = recovery_.newest_complete();
    if (options_.step) {
      if (const auto failure = recovery_.settle(options_.step, false)) throw Error(*failure);
      // The steps that a rollback leaves behind are kept, also one that a crash left in memory.
      if (recovery_.is_foreign()) persist_inheritance(recovery_);
    } else if (!first || newest == nullptr || !newest->at_hand || rank_.options.node_local) {
      const auto failure = recovery_.settle({}, false);
      if (recovery_.is_foreign()) insist(failure);
      if (failure) warn(failure->what());
    }
    if (!options_.step) settle_non_finite();
    recovery_.begin();
    wanted_.lacks = recovery_.lacks();
  }

  std::optional<Candidate> choose() {
    const std::string chosen = run_on_root(group_, phase_, [&] {
      const auto candidate =
          choose_step(rank_.store, run_, wanted_, recovery_.memory(), recovery_.previous());
      return candidate ? candidate->encode() : "";
    });
    return chosen.empty() ? std::nullopt : std::optional(Candidate::decode(chosen));
  }

  const HeldAttempt* held(const Candidate& candidate) const {
    const std::vector<HeldAttempt>& memory = recovery_.memory();
    const auto found = std::ranges::find(memory, candidate.attempt,
                                         [](const HeldAttempt& r) { return r.target.attempt; });
    return found == memory.end() ? nullptr : &*found;
  }

  // Before the load, which may fail for a reason that is not the checkpoint's.
  void hold(const Candidate& candidate) {
    const HeldAttempt* const in_memory = held(candidate);
    if (in_memory == nullptr) {
      rank_.set_newest(std::nullopt);
    } else if (!rank_.newest || rank_.newest->target.attempt != candidate.attempt) {
      rank_.set_newest(Rank::Newest{in_memory->target, candidate.stored,
                                    in_memory->needs_replicas(), candidate.non_finite.has_value()});
    }
    if (!candidate.stored && candidate.damaged_copy.empty() && recovery_.is_foreign()) {
      recovery_.rescue(candidate.attempt);
    }
  }

  SnapshotLocator locate(const Candidate& candidate) const {
    SnapshotLocator::Whereabouts where{candidate.attempt,
                                       {},
                                       {},
                                       candidate.in_memory ? nullptr : rank_.store,
                                       folder_of(candidate.step),
                                       rank_.options.node_local};
    run_collectively(group_, phase_, [&] {
      if (held(candidate) == nullptr) return;
      where.own = complete_slots_of(rank_.pool.own(), candidate.attempt, Replicas::kYes);
      where.visible = complete_slots_of(rank_.pool.visible(), candidate.attempt, Replicas::kYes);
    });
    return {where, group_, phase_};
  }

  Checkpoint open(const Candidate& candidate, const SnapshotLocator& locator) const {
    if (candidate.in_memory) return locator.open_from_memory();
    const std::string folder = folder_of(candidate.step);
    if (!store_.status(folder) && !rank_.options.node_local) {
      fail(Fault::kInvalid,
           "{} is not there, as it is for rank 0. Every rank must give the same folder, on a file "
           "system that they share, or pass node_local=True",
           quote(folder));
    }
    Checkpoint checkpoint = native::open_step(rank_.store, folder, locator.files());
    if (const auto problem = native::wrong_folder_name(folder, checkpoint.step))
      throw Error(Fault::kInvalid, *problem);
    checkpoint.step = candidate.step;
    return checkpoint;
  }

  // Nothing if it is damaged.
  std::optional<Restored> try_load(const Candidate& candidate) {
    const SnapshotLocator locator = locate(candidate);
    Group& readers = locator.group();
    Checkpoint& checkpoint = opened_.emplace_back();
    Restored restored;
    try {
      const auto problem = capture_error([&] {
        checkpoint = open(candidate, locator);
        choose_copies(checkpoint, rank_.options.copies);
      });
      if (agree(readers, phase_, problem, {sameness_vote(group_, checkpoint.identity)})[0] != 0) {
        fail(Fault::kInvalid, "the ranks see different checkpoints in {}",
             quote(folder_of(candidate.step)));
      }
      LoadOptions how{options_.strict, rank_.options.io, rank_.options.log};
      how.guide_options.guide = {rank_.options.guide, "the guide"};
      how.coordinates = rank_.options.coordinates;
      how.done = std::bind_front(&Continuity::go_on_from, &rank_.continuity);
      restored.is_finite = !candidate.non_finite;
      restored.loaded = load(checkpoint, readers, receiver_, how, phase_);
    } catch (const Error& error) {
      if (error.fault() != Fault::kDamaged) throw;
      rank_.lease.check_in_place(phase_);
      // Where slots were read beside the folder, they are suspected first.
      const bool in_memory = held(candidate) != nullptr;
      if (in_memory) {
        recovery_.spoil(candidate.attempt);
      } else {
        wanted_.spoiled.insert(candidate.step);
      }
      if (candidate.in_memory || !in_memory) {
        damage_.push_back(fmt::format("step {} is damaged{}: {}", candidate.step,
                                      in_memory ? " in memory" : "", error.what()));
        if (wanted_.lacks.contains(candidate.step))
          damage_.back() += "\n" + wanted_.lacks[candidate.step];
      }
      return std::nullopt;
    }
    const Votes read = agree(group_, phase_, std::nullopt,
                             {locator.traffic().memory > 0, locator.traffic().storage > 0});
    const bool from_storage = read[1] != 0 || (read[0] == 0 && !candidate.in_memory);
    restored.source = !from_storage ? "memory" : (read[0] != 0 ? "memory and storage" : "storage");
    return restored;
  }

  std::vector<std::string> all_damage() const {
    std::vector<std::string> all = recovery_.damage();
    all.insert(all.end(), damage_.begin(), damage_.end());
    return all;
  }

  std::nullopt_t finish_as_new() {
    rank_.lease.check_in_place(phase_);
    std::string damage;
    for (const std::string& message : all_damage()) damage += message + "\n";
    if (!damage.empty()) {
      fail(Fault::kDamaged, "{}{}", damage,
           options_.step ? "Ask for another step"
                         : fmt::format("{} has no sound step to fall back on. To start anew, use "
                                       "another folder",
                                       quote(run_)));
    }
    run_collectively(group_, phase_, [&] {
      if (!rank_.domain.leads) return;
      if (options_.step) fail_no_such_step(store_, run_, *options_.step);
      check_is_new(store_, run_);
    });
    if (!recovery_.memory().empty() || recovery_.has_undecided()) rank_.lease.begin({}, phase_);
    rank_.set_newest(std::nullopt);
    tidy_up(-1, true);
    rank_.continuity.start_new();
    rank_.record({EventKind::kStart, {}, "a new run, with " + describe_job(rank_)});
    return std::nullopt;
  }

  void set_damage_aside(const Candidate& candidate) {
    for (const std::string& message : all_damage()) warn(message);
    if (!candidate.damaged_copy.empty()) {
      warn(fmt::format("step {} is damaged in storage, and is written again from memory: {}",
                       candidate.step, candidate.damaged_copy));
      wanted_.spoiled.insert(candidate.step);
    }
    run_collectively(group_, phase_, [&] {
      if (!rank_.domain.leads) return;
      for (const int64_t step : wanted_.spoiled) {
        if (rank_.options.node_local && !store_.status(folder_of(step))) continue;
        const auto problem = capture_error([&] {
          const std::string path = quarantine(store_, folder_of(step), QuarantineReason::kDamaged);
          warn(fmt::format("the damaged step {} is set aside as {}; step {} is restored", step,
                           quote(path), candidate.step));
        });
        if (problem)
          rank_.options.log(Level::kWarning,
                            fmt::format("step {} cannot be set aside: {}", step, problem->what()));
      }
    });
  }

  // Retention sees one folder, and would keep such a step in place of one that can be loaded.
  void set_lacking_best_aside(const Candidate& candidate) {
    const Retention& retention = rank_.options.policy.retention;
    if (!retention.best || wanted_.lacks.empty() || !rank_.domain.leads) return;
    ignore_errors([&] {
      for (const RetentionDecision& decision : rule(store_, run_, retention)) {
        const int64_t step = decision.step.step;
        if (!decision.stays || !decision.step.counts() || step >= candidate.step ||
            !wanted_.lacks.contains(step))
          continue;
        const std::string path = quarantine(store_, decision.step.path, QuarantineReason::kDamaged);
        warn(fmt::format("step {} is set aside as {}: {}", step, quote(path),
                         wanted_.lacks.at(step)));
      }
    });
  }

  bool is_persisted(const Candidate& candidate) const {
    const auto& newest = rank_.newest;
    return candidate.stored ||
           (newest && newest->target.attempt == candidate.attempt && newest->requested);
  }

  void heal(const Candidate& candidate) {
    const HeldAttempt& in_memory = *held(candidate);
    if (!in_memory.needs_replicas() && !rank_.options.node_local)
      return recovery_.rescue(candidate.attempt);
    const auto failure =
        capture_error([&] { rewrite_together(rank_, in_memory.target, false, phase_); });
    if (failure)
      warn(fmt::format("step {} is only in memory: {}", candidate.step, failure->what()));
    rank_.set_newest(Rank::Newest{in_memory.target, !failure, true});
  }

  // The later steps stop counting only once this one can take their place.
  void roll_back(const Candidate& candidate) {
    rank_.steps.read(store_, run_, group_, phase_);
    const HeldAttempt* const in_memory = held(candidate);
    if (in_memory != nullptr && !is_persisted(candidate) &&
        rank_.steps.highest() > candidate.step) {
      const bool needs_replicas = in_memory->needs_replicas();
      (needs_replicas ? rewrite_together : persist_together)(rank_, in_memory->target, false,
                                                             phase_);
      rank_.set_newest(Rank::Newest{in_memory->target, true, needs_replicas});
    }
    run_collectively(group_, phase_, [&] {
      if (!rank_.domain.leads) return;
      const std::vector<int64_t> later = make_newest(store_, run_, candidate.step);
      if (later.empty()) return;
      const std::string message = fmt::format(
          "rolled back to step {}; {} superseded, and kept", candidate.step,
          later.size() == 1
              ? fmt::format("step {} is", later[0])
              : fmt::format("{} steps from {} to {} are", later.size(), later[0], later.back()));
      options_.step ? warn(message) : rank_.record({EventKind::kFallback, {}, message});
    });
    hold(candidate);
  }

  // Storage that cannot be written can still be restored from.
  void leave_non_finite(const Candidate& candidate) {
    warn(fmt::format("{}, so step {} is restored, the newest with finite weights",
                     candidate.skipped, candidate.step));
    const auto problem = capture_error([&] {
      run_collectively(group_, phase_, [&] {
        if (rank_.domain.leads)
          ignore_errors([&] { prune_non_finite(store_, run_, rank_.options.policy.retention); });
      });
      roll_back(candidate);
    });
    if (problem && problem->fault() != Fault::kIo) throw Error(*problem);
    if (problem) warn(fmt::format("the later steps cannot be superseded: {}", problem->what()));
  }

  // With strict=False, a name that only the damaged step has may have got anything from it.
  void check_not_tainted(const Loaded& loaded) {
    run_collectively(group_, phase_, [&] {
      for (const std::string& name : loaded.missing) {
        const auto has_it = [&](const Checkpoint& c) { return c.catalog.find(name) != nullptr; };
        if (std::none_of(opened_.begin(), opened_.end() - 1, has_it)) continue;
        fail(Fault::kInvalid,
             "{} may have been read from a damaged step, and the step before lacks it. Build the "
             "state anew, and restore again",
             quote(name));
      }
    });
  }

  void finish(const Candidate& candidate, const Restored& restored) {
    const bool fell_back = opened_.size() > 1;
    const bool heals = !candidate.damaged_copy.empty();
    // Snapshots of later steps must be neither committed nor restored from now on.
    const HeldAttempt* const newest = recovery_.newest_complete();
    if (options_.step || fell_back || heals || !candidate.skipped.empty() ||
        recovery_.has_undecided() || (newest && newest->target.attempt != candidate.attempt)) {
      rank_.lease.begin(
          candidate.in_memory ? std::vector{candidate.attempt} : std::vector<native::Attempt>(),
          phase_);
    }
    if (heals || !all_damage().empty()) set_damage_aside(candidate);
    set_lacking_best_aside(candidate);
    if (heals) heal(candidate);
    if (options_.step) roll_back(candidate);
    if (!candidate.skipped.empty()) leave_non_finite(candidate);
    const HeldAttempt* const in_memory = held(candidate);
    // The machine that is lost may have taken a part of every stored step with it.
    if (rank_.options.node_local && !heals && in_memory != nullptr && in_memory->needs_replicas() &&
        !is_persisted(candidate))
      heal(candidate);
    tidy_up(candidate.step, in_memory == nullptr || in_memory->target.world_size != group_.size());
    if (fell_back) check_not_tainted(restored.loaded);
    rank_.record({EventKind::kStart, candidate.step,
                  fmt::format("restored from {}, with {}", restored.source, describe_job(rank_))});
    rank_.options.log(Level::kInfo, fmt::format("restored step {} of {} from {}", candidate.step,
                                                quote(run_), restored.source));
  }

  // Slots that suit another layout are freed now, before any rank allocates its own.
  void tidy_up(int64_t step, bool release_slots) {
    rank_.pool.forget_others(release_slots);
    recovery_.finish();
    if (group_.rank() == 0) ignore_errors([&] { warn_of_unfinished(step); });
    rank_.steps.read(store_, run_, group_, phase_);
    rank_.steps.note(step);
  }

  void warn_of_unfinished(int64_t restored) const {
    for (const HeldAttempt& held : recovery_.memory()) {
      const SaveAttempt& target = held.target;
      if (options_.step || target.step <= restored || !recovery_.previous().admits(target.attempt))
        continue;
      std::vector<int> lacking;
      for (int rank = 0; rank < target.world_size; ++rank) {
        if (!held.ranks[static_cast<size_t>(rank)]) lacking.push_back(rank);
      }
      if (lacking.empty()) continue;
      warn(fmt::format("step {} is skipped: memory has no whole snapshot of it from {}",
                       target.step, format_ranks(lacking)));
    }
    const std::vector<native::StepFolder> steps = native::list_steps(store_, run_);
    for (const native::StepFolder& step : steps) {
      if (!step.is_dangling || step.step <= restored) continue;
      warn(fmt::format("{} is a link to nothing, so step {} is restored", quote(step.path),
                       restored));
      quarantine(store_, step.path,
                 QuarantineReason::kDamaged);  // The run has to be able to save that step.
    }
    if (steps.empty() || steps.back().is_dangling || steps.back().committed ||
        steps.back().step <= restored)
      return;
    warn(fmt::format(
        "{} is skipped: it has no {}, so its save did not finish or it was copied in part",
        quote(steps.back().path), native::kManifestName));
  }

  Rank& rank_;
  Group& group_;
  Store& store_;
  const std::string& run_;
  const Receiver& receiver_;
  const RestoreOptions& options_;
  const std::string& phase_;
  CrashRecovery recovery_;
  RestoreTarget wanted_;
  std::deque<Checkpoint> opened_;  // Each that has been tried, and is pinned to the end.
  std::vector<std::string> damage_;
};

}  // namespace

std::optional<Restored> restore(Rank& rank, const Receiver& receiver, const RestoreOptions& options,
                                const std::string& phase) {
  rank.steps.forget();
  rank.continuity.begin_restore();
  try {
    return Restorer(rank, receiver, options, phase).run();
  } catch (const Error& error) {
    rank.continuity.forget();
    rank.record({EventKind::kFailure, options.step, fmt::format("not restored: {}", error.what())});
    throw;
  }
}

void take_over(Rank& rank, const std::string& phase) {
  rank.steps.forget();
  CrashRecovery recovery(rank, phase);
  persist_inheritance(recovery);
  rank.committer.reconcile(recovery.previous(), phase);
  rank.lease.begin({}, phase);
  rank.set_newest(std::nullopt);
  rank.pool.forget_others(false);
  recovery.finish();
  rank.record({EventKind::kStart, {}, "opened by a save, with " + describe_job(rank)});
}

}  // namespace shardkeep
