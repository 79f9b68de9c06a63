#include "recovery/crash_recovery.h"

#include "base/text.h"
#include "node/rescue.h"
#include "node/weights.h"
#include "recovery/snapshot_persister.h"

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

CrashRecovery::CrashRecovery(Rank& rank, const std::string& phase)
    : rank_(rank),
      phase_(phase),
      latest_(rank.lease.claim(phase)),
      foreign_(rank.holds_inheritance || !rank.lease.is_own(previous())) {
  rank_.holds_inheritance = foreign_;
  look([&] {
    for (const std::shared_ptr<Slot>& slot : rank_.pool.adopt()) {
      const SlotStatus status = slot->status();
      const auto header = slot->header(status);
      if (!header && status.copy == CopyState::kComplete) {
        rank_.options.log(Level::kWarning,
                          "a snapshot in memory is damaged: its label fails its checksum");
      }
      if (header && previous().admits(header->target.attempt) &&
          (status.is_pending() || status.outcome == Outcome::kFailed)) {
        rank_.pending.add_inherited(rank_.pool.track({slot, status, *header}, header->taken));
      }
    }
    // They may be all that is left of a run whose storage is away, and then this one is not new.
    for (const SlotView& view : look_at(rank_.pool.own(), Replicas::kYes)) {
      if (previous() == Generation()) check_not_unmounted(view.header.target);
    }
  });
  rank_.holds_inheritance = foreign_ && !memory_.empty();
}

void CrashRecovery::look(const std::function<void()>& first) {
  Slots visible;
  run_collectively(*rank_.group, phase_, [&] {
    if (first) first();
    for (const SlotView& view : look_at(rank_.pool.own(), Replicas::kYes))
      check_weights(view, rank_.options.io.threads);
    visible = rank_.pool.visible();
  });
  memory_ = take_inventory(*rank_.group, rank_.options.folder, visible, previous().job, phase_);
  std::erase_if(memory_, [&](const HeldAttempt& held) {
    const native::Attempt& attempt = held.target.attempt;
    if (std::ranges::find(spoiled_, attempt) != spoiled_.end()) return true;
    if (!held.damaged_rank || !previous().admits(attempt)) return false;
    spoiled_.push_back(attempt);
    damage_.push_back(
        fmt::format("step {} is damaged in memory: the snapshot of rank {} fails its checksums",
                    held.target.step, *held.damaged_rank));
    return true;
  });
}

void CrashRecovery::spoil(const native::Attempt& attempt) { spoiled_.push_back(attempt); }

const HeldAttempt* CrashRecovery::newest_complete() const {
  const auto found = std::ranges::find_if(memory_, [&](const HeldAttempt& held) {
    return held.is_complete() && previous().admits(held.target.attempt);
  });
  return found == memory_.end() ? nullptr : &*found;
}

// A node may have been lost after it had written its part.
bool CrashRecovery::can_be_completed(const HeldAttempt& held) {
  if (held.is_complete()) return true;
  std::vector<uint64_t> receipts(held.ranks.size());
  run_collectively(*rank_.group, phase_, [&] {
    if (!rank_.domain.leads) return;
    std::ranges::fill(receipts, 1);
    for (const int rank : ranks_without_receipt(*rank_.store, held.target))
      receipts[static_cast<size_t>(rank)] = 0;
  });
  rank_.group->sum(receipts, phase_);
  for (size_t rank = 0; rank < receipts.size(); ++rank) {
    if (receipts[rank] == 0 && !held.originals[rank]) return false;
  }
  return std::ranges::find(held.originals, true) != held.originals.end();
}

std::optional<Error> CrashRecovery::settle(std::optional<int64_t> step, bool always) {
  if (memory_.empty()) return std::nullopt;
  run_collectively(*rank_.group, phase_, [&] { rank_.pool.await_idle(); });
  look();
  while (true) {
    const HeldAttempt* chosen = nullptr;
    for (const HeldAttempt& held : memory_) {
      const SaveAttempt& target = held.target;
      if (!previous().admits(target.attempt) || target.step != step.value_or(target.step)) continue;
      if (held.committed || (held.at_hand && !always)) return std::nullopt;
      if (can_be_completed(held)) {
        chosen = &held;
        break;
      }
    }
    if (chosen == nullptr) return std::nullopt;
    const SaveAttempt target = chosen->target;
    auto failure = capture_error([&] {
      if (!chosen->needs_replicas()) return persist_together(rank_, target, !step, phase_);
      begin();
      rewrite_together(rank_, target, !step, phase_);
    });
    const size_t spoiled = spoiled_.size();
    look();
    if (spoiled_.size() == spoiled) return failure;
  }
}

std::optional<Error> CrashRecovery::settle_finite(bool always) {
  const auto bad = std::ranges::find(memory_, true, &HeldAttempt::is_non_finite);
  const auto finite = std::ranges::find(bad, memory_.end(), false, &HeldAttempt::is_non_finite);
  return finite == memory_.end() ? std::nullopt : settle(finite->target.step, always);
}

void CrashRecovery::begin() {
  auto [lacks, inherited, has_steps] = rank_.committer.reconcile(previous(), phase_);
  lacks_ = std::move(lacks);
  has_undecided_ = !inherited.empty();
  const HeldAttempt* const newest = newest_complete();
  for (const HeldAttempt& held : memory_) {
    const bool is_partial = newest == nullptr || &held < newest;
    if (!previous().admits(held.target.attempt) || (is_partial && !rank_.options.node_local))
      continue;
    inherited.push_back(held.target.attempt);
    has_undecided_ = has_undecided_ || is_partial;
  }
  if (has_undecided_ && !has_steps && newest == nullptr && latest_.folders < previous().folders) {
    fail(Fault::kDamaged,
         "{} has only a part of a step, and this job has {} of the {} node-local folders that the "
         "last one had. Start again with the missing machines, or with their folders copied to "
         "others; to start anew, use another folder",
         quote(rank_.options.folder), latest_.folders, previous().folders);
  }
  rank_.lease.begin(std::move(inherited), phase_);
}

void CrashRecovery::rescue(const native::Attempt& attempt) {
  const auto held =
      std::ranges::find(memory_, attempt, [](const HeldAttempt& r) { return r.target.attempt; });
  if (held != memory_.end() && held->needs_replicas()) return;  // No agent writes those.
  if (held != memory_.end() && held->failed) {
    run_collectively(*rank_.group, phase_, [&] {
      if (rank_.domain.leads) ignore_errors([&] { clear_markers(*rank_.store, held->target); });
    });
  }
  rank_.pending.review();  // While the slots still say how the last try went.
  for (const SlotView& slot : complete_slots_of(rank_.pool.own(), attempt)) {
    if (slot.slot->request(slot.status.serial, rescue_flags(slot.status))) {
      rank_.pending.add_inherited(rank_.pool.track(slot, slot.header.taken));
    }
  }
}

void CrashRecovery::finish() const {
  rank_.holds_inheritance = false;
  if (!rank_.domain.leads || !foreign_ || previous() == Generation()) return;
  ignore_errors([&] { Pruner(*rank_.store, rank_.options.folder).sweep(previous()); });
}

}  // namespace shardkeep
