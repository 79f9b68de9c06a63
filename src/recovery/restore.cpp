#include "recovery/restore.h"

#include "base/text.h"
#include "native/reader.h"
#include "recovery/other_steps.h"

namespace shardkeep {

std::optional<Restored> Restorer::run(const Receiver& receiver) {
  steps_.forget();
  continuity_.begin_restore();
  try {
    recovery_.claim(phase_);
    for (bool is_first_try = true;; is_first_try = false) {
      prepare(is_first_try);
      const auto candidate = choose();
      if (!candidate) break;
      // Before the load, which may fail for a reason that is not the checkpoint's.
      if (!options_.step) keep_in_memory(*candidate);
      if (auto restored = try_load(*candidate, receiver)) {
        finish(*candidate, *restored);
        return restored;
      }
    }
    start_new_run();
    return std::nullopt;
  } catch (const Error& error) {
    continuity_.forget();
    job_.record(
        {EventKind::kFailure, options_.step, fmt::format("not restored: {}", error.what())});
    throw;
  }
}

// After this, every rank can read all that can be restored, and no later step can appear.
void Restorer::prepare(bool is_first_try) {
  if (options_.step) {
    if (const auto failure = recovery_.make_restorable(options_.step, phase_))
      throw Error(*failure);
    // The steps that a rollback leaves behind are kept, also one that a crash left in memory.
    if (recovery_.follows_other_job()) recovery_.persist_inheritance(phase_);
  } else {
    // The usual restart waits for no write: memory has all of the newest step.
    const HeldAttempt* const newest = recovery_.newest_complete();
    if (!is_first_try || newest == nullptr || !newest->is_readable || commit_.spreads_steps()) {
      const auto failure = recovery_.make_restorable({}, phase_);
      if (recovery_.follows_other_job()) require_rescued(failure);
      if (failure) job_.warn_of_fallback(failure->what());
    }
    recovery_.step_back_from_non_finite(phase_);
  }
  recovery_.begin_generation(phase_);
  wanted_.missing_files = recovery_.missing_files();
}

std::optional<Candidate> Restorer::choose() {
  const std::string chosen = run_on_root(job_.group, phase_, [&] {
    const auto candidate = choose_step(job_.store, job_.options.folder, wanted_, recovery_.memory(),
                                       recovery_.previous());
    return candidate ? candidate->encode() : "";
  });
  return chosen.empty() ? std::nullopt : std::optional(Candidate::decode(chosen));
}

// Makes the candidate's snapshot, if it has one, the job's newest. If that is a dead job's and only
// in memory, its rescue begins.
void Restorer::keep_in_memory(const Candidate& candidate) {
  const HeldAttempt* const held = recovery_.find(candidate.attempt);
  const auto& newest = tracker_.newest();
  if (held == nullptr) {
    tracker_.none_chosen();
  } else if (!newest || newest->target.attempt != candidate.attempt) {
    tracker_.chosen_in_memory({.target = held->target,
                               .is_requested = candidate.stored,
                               .needs_replicas = held->needs_replicas(),
                               .is_non_finite = candidate.non_finite.has_value()});
  }
  if (!candidate.stored && candidate.damaged_copy.empty() && recovery_.follows_other_job())
    recovery_.start_rescue(candidate.attempt, phase_);
}

Checkpoint Restorer::open(const Candidate& candidate, const SnapshotLocator& locator) const {
  if (candidate.in_memory) return locator.open_from_memory();
  const std::string folder = job_.folder_of(candidate.step);
  if (!job_.store->status(folder) && !commit_.spreads_steps()) {
    fail(Fault::kInvalid,
         "{} is not there, as it is for rank 0. Every rank must give the same folder, on a file "
         "system that they share, or pass node_local=True",
         quote(folder));
  }
  Checkpoint checkpoint = native::open_step(job_.store, folder, locator.files());
  if (const auto problem = native::wrong_folder_name(folder, checkpoint.step))
    throw Error(Fault::kInvalid, *problem);
  checkpoint.step = candidate.step;
  return checkpoint;
}

// Returns nothing if the candidate is damaged.
std::optional<Restored> Restorer::try_load(const Candidate& candidate, const Receiver& receiver) {
  const SnapshotLocator locator =
      recovery_.locate(candidate.attempt, candidate.step, candidate.in_memory, phase_);
  Group& readers = locator.group();
  Checkpoint& checkpoint = opened_.emplace_back();
  Restored restored{.is_finite = !candidate.non_finite};
  try {
    const auto problem = capture_error([&] {
      checkpoint = open(candidate, locator);
      choose_copies(checkpoint, job_.options.copies);
    });
    if (!same_on_all_ranks(readers, phase_, checkpoint.identity, problem)) {
      fail(Fault::kInvalid, "the ranks see different checkpoints in {}",
           quote(job_.folder_of(candidate.step)));
    }
    LoadOptions how{options_.strict, job_.options.io, job_.options.log};
    how.guide_options.guide = {job_.options.guide, "the guide"};
    how.store = job_.store;
    how.coordinates = job_.options.coordinates;
    how.done = std::bind_front(&Continuity::go_on_from, &continuity_);
    restored.loaded = load(checkpoint, readers, receiver, how, phase_);
  } catch (const Error& error) {
    if (error.fault() != Fault::kDamaged) throw;
    lease_.check_in_place(phase_);
    note_damage(candidate, error);
    return std::nullopt;
  }
  struct Votes {
    Vote memory, storage;
  };
  const Votes read = agree(
      job_.group, phase_, {},
      Votes{.memory = locator.traffic().memory > 0, .storage = locator.traffic().storage > 0});
  const bool from_storage = read.storage || (!read.memory && !candidate.in_memory);
  restored.source = !from_storage ? "memory" : (read.memory ? "memory and storage" : "storage");
  return restored;
}

// Where slots were read beside the folder, they are suspected first, and the next try reads only
// the folder.
void Restorer::note_damage(const Candidate& candidate, const Error& error) {
  const bool has_slots = recovery_.find(candidate.attempt) != nullptr;
  if (has_slots) {
    recovery_.mark_damaged(candidate.attempt);
    if (!candidate.in_memory) return;
  } else {
    wanted_.damaged.insert(candidate.step);
  }
  damage_.push_back(fmt::format("step {} is damaged{}: {}", candidate.step,
                                has_slots ? " in memory" : "", error.what()));
  if (wanted_.missing_files.contains(candidate.step))
    damage_.back() += "\n" + wanted_.missing_files[candidate.step];
}

std::vector<std::string> Restorer::all_damage() const {
  std::vector<std::string> all = recovery_.damage();
  all.insert(all.end(), damage_.begin(), damage_.end());
  return all;
}

// For when there is no candidate. Fails unless that is because the run is new.
void Restorer::start_new_run() {
  const std::string& run = job_.options.folder;
  lease_.check_in_place(phase_);
  std::string damage;
  for (const std::string& message : all_damage()) damage += message + "\n";
  if (!damage.empty()) {
    fail(Fault::kDamaged, "{}{}", damage,
         options_.step ? "Ask for another step"
                       : fmt::format("{} has no valid step to fall back on. To start anew, use "
                                     "another folder",
                                     quote(run)));
  }
  job_.in_each_folder(phase_, [&] {
    if (options_.step) fail_no_such_step(*job_.store, run, *options_.step);
    check_is_new(*job_.store, run);
  });
  if (!recovery_.memory().empty() || recovery_.has_undecided()) lease_.begin_generation({}, phase_);
  tracker_.none_chosen();
  end_takeover(-1, true);
  continuity_.start_new();
  job_.record({EventKind::kStart, {}, "a new run, with " + describe_job(job_)});
}

// No step is quarantined or superseded before this one is loaded. Several cases may apply:
//
//   Case                                             | What is done
//   -------------------------------------------------+--------------------------------------------
//   It is the newest step, and valid                 | Nothing
//   Later snapshots exist, or may exist elsewhere    | A new generation shuts them out
//   Steps were found damaged                         | They are quarantined
//   Its own folder is damaged, but memory had it     | That is quarantined, and written again
//   The user has asked for this step                 | The later steps are superseded
//   Later steps have NaN or Inf                      | The same
//   Node-local folders, and a part only in a replica | It is written now, since the lost machine
//                                                    | may have had a part of every stored step
void Restorer::finish(const Candidate& candidate, const Restored& restored) {
  const HeldAttempt* const held = recovery_.find(candidate.attempt);
  const HeldAttempt* const newest = recovery_.newest_complete();
  const bool fell_back = opened_.size() > 1;
  const bool is_folder_damaged = !candidate.damaged_copy.empty();
  const bool skips_non_finite = !candidate.skipped.empty();
  if (options_.step || fell_back || is_folder_damaged || skips_non_finite ||
      recovery_.has_undecided() || (newest != nullptr && newest != held)) {
    lease_.begin_generation(
        candidate.in_memory ? std::vector{candidate.attempt} : std::vector<native::Attempt>(),
        phase_);
  }
  for (const std::string& message : all_damage()) job_.warn_of_fallback(message);
  if (is_folder_damaged) {
    job_.warn_of_fallback(
        fmt::format("step {} is damaged in storage, and is written again from memory: {}",
                    candidate.step, candidate.damaged_copy));
    wanted_.damaged.insert(candidate.step);
  }
  if (!wanted_.damaged.empty()) quarantine_damaged(job_, wanted_.damaged, candidate.step, phase_);
  quarantine_incomplete_best(job_, wanted_.missing_files, candidate.step);
  if (is_folder_damaged) rewrite_from_memory(candidate);
  if (options_.step) roll_back(candidate);
  if (skips_non_finite) supersede_non_finite(candidate);
  if (commit_.spreads_steps() && !is_folder_damaged && held != nullptr && held->needs_replicas() &&
      !is_persisted(candidate))
    rewrite_from_memory(candidate);

  // Slots that suit another layout are freed now, before any rank allocates its own.
  end_takeover(candidate.step, held == nullptr || held->target.world_size != job_.group.size());
  if (fell_back) check_not_tainted(restored.loaded);
  job_.record({EventKind::kStart, candidate.step,
               fmt::format("restored from {}, with {}", restored.source, describe_job(job_))});
  job_.options.log(Level::kInfo, fmt::format("restored step {} of {} from {}", candidate.step,
                                             quote(job_.options.folder), restored.source));
}

bool Restorer::is_persisted(const Candidate& candidate) const {
  const auto& newest = tracker_.newest();
  return candidate.stored ||
         (newest && newest->target.attempt == candidate.attempt && newest->is_requested);
}

void Restorer::rewrite_from_memory(const Candidate& candidate) {
  const HeldAttempt& held = *recovery_.find(candidate.attempt);
  if (!held.needs_replicas() && !commit_.spreads_steps())
    return recovery_.start_rescue(candidate.attempt, phase_);
  const auto failure =
      capture_error([&] { persister_.persist_by_ranks(held.target, Purpose::kSave, phase_); });
  if (failure) {
    job_.warn_of_fallback(
        fmt::format("step {} is only in memory: {}", candidate.step, failure->what()));
  }
  tracker_.chosen_in_memory(
      {.target = held.target, .is_requested = !failure, .needs_replicas = true});
}

// The later steps are superseded only once this one is in storage, and can take their place.
void Restorer::roll_back(const Candidate& candidate) {
  steps_.read(phase_);
  const HeldAttempt* const held = recovery_.find(candidate.attempt);
  if (held != nullptr && !is_persisted(candidate) && steps_.highest() > candidate.step) {
    persister_.persist(held->target, held->needs_replicas(), Purpose::kSave, phase_);
    tracker_.chosen_in_memory(
        {.target = held->target, .is_requested = true, .needs_replicas = held->needs_replicas()});
  }
  supersede_later(job_, candidate.step, options_.step.has_value(), phase_);
  keep_in_memory(candidate);
}

// A failure of storage is only a warning, so that a read-only run can be restored from.
void Restorer::supersede_non_finite(const Candidate& candidate) {
  job_.warn_of_fallback(fmt::format("{}, so step {} is restored, the newest with finite weights",
                                    candidate.skipped, candidate.step));
  const auto problem = capture_error([&] {
    job_.in_each_folder(phase_, [&] {
      ignore_errors([&] {
        prune_non_finite(*job_.store, job_.options.folder, job_.options.policy.retention);
      });
    });
    roll_back(candidate);
  });
  if (!problem) return;
  if (problem->fault() != Fault::kIo) throw Error(*problem);
  job_.warn_of_fallback(fmt::format("the later steps cannot be superseded: {}", problem->what()));
}

// With strict=False, a name that only a damaged step has may have got anything from that step.
void Restorer::check_not_tainted(const Loaded& loaded) {
  run_collectively(job_.group, phase_, [&] {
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

void Restorer::end_takeover(int64_t step, bool release_slots) {
  recovery_.finish(release_slots);
  if (job_.group.rank() == 0) {
    ignore_errors([&] {
      if (!options_.step)
        warn_of_partial_snapshots(job_, recovery_.memory(), recovery_.previous(), step);
      warn_of_unusable_folders(job_, step);
    });
  }
  steps_.read(phase_);
  steps_.note(step);
}

}  // namespace shardkeep
