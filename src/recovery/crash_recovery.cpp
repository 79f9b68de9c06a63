#include "recovery/crash_recovery.h"

#include "base/text.h"
#include "node/rescue.h"
#include "node/weights.h"

namespace shardkeep {
namespace {

void check_not_unmounted(const SaveAttempt& target) {
  const auto problem = capture_error([&] { check_mounted(target.run, target.mount); });
  if (!problem) return;
  fail(problem->fault(),
       "{}. An earlier job has left its step {} in memory. Mount it again, or give that step up "
       "with `shardkeep clean --force` on each machine",
       problem->what(), target.step);
}

}  // namespace

void require_rescued(const std::optional<Error>& failure) {
  if (!failure) return;
  fail(failure->fault(),
       "{}\nAn earlier job has left that step in memory, and it has to reach storage before this "
       "one can go on. Fix that, or give the step up with `shardkeep clean --force` on each "
       "machine",
       failure->what());
}

std::string describe_job(const JobContext& job) {
  return fmt::format("{} and {}", count_of(job.group.size(), "rank"),
                     job.options.policy.retention.text());
}

void CrashRecovery::take_over(const Phase& phase) {
  claim(phase);
  persist_inheritance(phase);
  commit_.reconcile(previous(), phase);
  lease_.begin_generation({}, phase);
  tracker_.none_chosen();
  finish(false);
  job_.record({EventKind::kStart, {}, "opened by a save, with " + describe_job(job_)});
}

void CrashRecovery::claim(const Phase& phase) {
  found_ = {.latest = lease_.claim(phase)};
  found_.is_other_job = tracker_.has_inheritance() || !lease_.is_own(previous().job);
  // Until the inventory has been taken, the slots may hold anything.
  tracker_.slots_adopted(follows_other_job());
  update_inventory(phase, [&] { adopt_slots(); });
  tracker_.slots_adopted(follows_other_job() && !memory().empty());
}

void CrashRecovery::adopt_slots() {
  for (const std::shared_ptr<Slot>& slot : pool_.adopt()) {
    const SlotStatus status = slot->status();
    const auto header = slot->header(status);
    if (!header && status.copy == CopyState::kComplete) {
      job_.options.log(Level::kWarning,
                       "a snapshot in memory is damaged: its header fails its checksum");
    }
    if (header && previous().admits(header->target.attempt) &&
        (status.is_pending() || status.outcome == Outcome::kFailed)) {
      pending_.add_inherited(pool_.track({slot, status, *header}, header->taken));
    }
  }
  // Slots may be all that is left of a run whose storage is not mounted. That run is not new.
  for (const SlotView& view : look_at(pool_.own(), Replicas::kYes)) {
    if (previous() == Generation()) check_not_unmounted(view.header.target);
  }
}

void CrashRecovery::update_inventory(const Phase& phase, const std::function<void()>& first) {
  Slots visible;
  run_collectively(job_.group, phase, [&] {
    if (first) first();
    for (const SlotView& view : look_at(pool_.own(), Replicas::kYes))
      check_weights(view, job_.options.io.threads);
    visible = pool_.visible();
  });
  found_.memory = take_inventory(job_.group, job_.options.folder, visible, previous().job, phase);
  std::erase_if(found_.memory, [&](const HeldAttempt& held) {
    const native::Attempt& attempt = held.target.attempt;
    if (std::ranges::count(found_.damaged, attempt) > 0) return true;
    if (!held.damaged_rank || !previous().admits(attempt)) return false;
    mark_damaged(attempt);
    found_.damage.push_back(
        fmt::format("step {} is damaged in memory: the snapshot of rank {} fails its checksums",
                    held.target.step, *held.damaged_rank));
    return true;
  });
}

const HeldAttempt* CrashRecovery::find(const native::Attempt& attempt) const {
  const auto found = std::ranges::find(memory(), attempt,
                                       [](const HeldAttempt& held) { return held.target.attempt; });
  return found == memory().end() ? nullptr : &*found;
}

const HeldAttempt* CrashRecovery::newest_complete() const {
  const auto found = std::ranges::find_if(memory(), [&](const HeldAttempt& held) {
    return held.is_complete() && previous().admits(held.target.attempt);
  });
  return found == memory().end() ? nullptr : &*found;
}

// An attempt that memory has only in part can be completed if the machines that were lost had
// written their parts by then.
bool CrashRecovery::can_be_completed(const HeldAttempt& held, const Phase& phase) {
  if (held.is_complete()) return true;
  std::vector<uint64_t> receipts(held.ranks.size());
  job_.in_each_folder(phase, [&] {
    std::ranges::fill(receipts, 1);
    for (const int rank : ranks_without_receipt(*job_.store, held.target))
      receipts[static_cast<size_t>(rank)] = 0;
  });
  job_.group.sum(receipts, phase.text);
  for (size_t rank = 0; rank < receipts.size(); ++rank) {
    if (receipts[rank] == 0 && !held.originals[rank]) return false;
  }
  return std::ranges::find(held.originals, true) != held.originals.end();
}

// Persists the newest attempt that can be completed, unless it meets `need` already. If that finds
// it damaged, the one before it is tried.
std::optional<Error> CrashRecovery::flush(std::optional<int64_t> step, Need need,
                                          const Phase& phase) {
  if (memory().empty()) return std::nullopt;
  run_collectively(job_.group, phase, [&] { pool_.await_idle(); });
  update_inventory(phase);
  while (true) {
    const HeldAttempt* chosen = nullptr;
    for (const HeldAttempt& held : memory()) {
      const SaveAttempt& target = held.target;
      if (!previous().admits(target.attempt) || target.step != step.value_or(target.step)) continue;
      if (held.committed || (held.is_readable && need == Need::kRestorable)) return std::nullopt;
      if (can_be_completed(held, phase)) {
        chosen = &held;
        break;
      }
    }
    if (chosen == nullptr) return std::nullopt;
    auto failure = capture_error([&] {
      if (chosen->needs_replicas()) begin_generation(phase);  // It becomes an attempt of this job.
      persister_.persist(chosen->target, chosen->needs_replicas(),
                         step ? Purpose::kSave : Purpose::kRescue, phase);
    });
    const size_t damaged = found_.damaged.size();
    update_inventory(phase);
    if (found_.damaged.size() == damaged) return failure;
  }
}

// If memory has attempts with NaN or Inf, flushes the finite one before them.
void CrashRecovery::flush_last_finite(Need need, const Phase& phase) {
  const auto bad = std::ranges::find(memory(), true, &HeldAttempt::is_non_finite);
  const auto finite = std::ranges::find(bad, memory().end(), false, &HeldAttempt::is_non_finite);
  if (finite != memory().end()) require_rescued(flush(finite->target.step, need, phase));
}

std::optional<Error> CrashRecovery::make_restorable(std::optional<int64_t> step,
                                                    const Phase& phase) {
  return flush(step, Need::kRestorable, phase);
}

void CrashRecovery::step_back_from_non_finite(const Phase& phase) {
  if (!follows_other_job() || std::ranges::none_of(memory(), &HeldAttempt::is_non_finite)) return;
  if (const auto failure = flush({}, Need::kInStorage, phase))
    job_.warn_of_fallback(failure->what());
  flush_last_finite(Need::kRestorable, phase);
}

void CrashRecovery::persist_inheritance(const Phase& phase) {
  require_rescued(flush({}, Need::kInStorage, phase));
  flush_last_finite(Need::kInStorage, phase);
}

void CrashRecovery::begin_generation(const Phase& phase) {
  auto [missing_files, inherited, has_steps] = commit_.reconcile(previous(), phase);
  found_.missing_files = std::move(missing_files);
  found_.has_undecided = !inherited.empty();
  const HeldAttempt* const newest = newest_complete();
  for (const HeldAttempt& held : memory()) {
    const bool is_partial = newest == nullptr || &held < newest;
    if (!previous().admits(held.target.attempt) || (is_partial && !commit_.spreads_steps()))
      continue;
    inherited.push_back(held.target.attempt);
    found_.has_undecided = found_.has_undecided || is_partial;
  }
  const int folders = found_.latest.folders;
  if (has_undecided() && !has_steps && newest == nullptr && folders < previous().folders) {
    fail(Fault::kDamaged,
         "{} has only a part of a step, and this job has {} of the {} node-local folders that the "
         "last one had. Start again with the missing machines, or with their folders copied to "
         "others; to start anew, use another folder",
         quote(job_.options.folder), folders, previous().folders);
  }
  lease_.begin_generation(std::move(inherited), phase);
}

void CrashRecovery::start_rescue(const native::Attempt& attempt, const Phase& phase) {
  const HeldAttempt* const held = find(attempt);
  if (held != nullptr && held->needs_replicas()) return;  // No agent writes those.
  if (held != nullptr && held->failed) {
    job_.in_each_folder(phase,
                        [&] { ignore_errors([&] { clear_markers(*job_.store, held->target); }); });
  }
  pending_.review();  // While the slots still say how the last try went.
  for (const SlotView& slot : complete_slots_of(pool_.own(), attempt)) {
    if (slot.slot->request(slot.status.serial, rescue_flags(slot.status)))
      pending_.add_inherited(pool_.track(slot, slot.header.taken));
  }
}

SnapshotLocator CrashRecovery::locate(const native::Attempt& attempt, int64_t step,
                                      bool is_all_in_memory, const Phase& phase) const {
  SnapshotLocator::Places places{.attempt = attempt,
                                 .store = is_all_in_memory ? nullptr : job_.store,
                                 .folder = job_.folder_of(step),
                                 .is_spread = commit_.spreads_steps()};
  run_collectively(job_.group, phase, [&] {
    if (find(attempt) == nullptr) return;
    places.own = complete_slots_of(pool_.own(), attempt, Replicas::kYes);
    places.visible = complete_slots_of(pool_.visible(), attempt, Replicas::kYes);
  });
  return {places, job_.group, phase};
}

void CrashRecovery::finish(bool release_slots) {
  pool_.forget_others(release_slots);
  tracker_.takeover_finished();
  if (!job_.domain.leads || !follows_other_job() || previous() == Generation()) return;
  ignore_errors([&] { Pruner(*job_.store, job_.options.folder).sweep(previous()); });
}

}  // namespace shardkeep
