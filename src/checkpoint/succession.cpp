#include "checkpoint/succession.h"

#include "base/text.h"
#include "checkpoint/persisting.h"
#include "node/rescue.h"
#include "node/weights.h"

namespace shardkeep {
namespace {

void check_not_unmounted(const Target& target) {
  const auto problem = problem_of([&] { check_mounted(target.run, target.mount); });
  if (!problem) return;
  fail(problem->fault(),
       "{}. An earlier job has left its step {} in memory. Mount it again, or give that step up "
       "with `shardkeep clean --force` on each machine",
       problem->what(), target.step);
}

}  // namespace

Succession::Succession(Rank& rank, const std::string& phase)
    : rank_(rank),
      phase_(phase),
      lineage_(rank.tenure.claim(phase)),
      foreign_(rank.holds_inheritance || !rank.tenure.is_own(previous())) {
  rank_.holds_inheritance = foreign_;
  look([&] {
    for (const std::shared_ptr<Slot>& slot : rank_.pool.adopt()) {
      const SlotStatus status = slot->status();
      const auto label = slot->label(status);
      if (!label && status.snap == Snap::kWhole) {
        rank_.options.log(Level::kWarning,
                          "a snapshot in memory is damaged: its label fails its checksum");
      }
      if (label && previous().admits(label->target.attempt) &&
          (status.is_pending() || status.outcome == Outcome::kFailed)) {
        rank_.backlog.add_inherited(rank_.pool.track({slot, status, *label}, label->taken));
      }
    }
    // They may be all that is left of a run whose storage is away, and then this one is not new.
    for (const Sight& sight : look_at(rank_.pool.own(), Replicas::kYes)) {
      if (previous() == Generation()) check_not_unmounted(sight.label.target);
    }
  });
  rank_.holds_inheritance = foreign_ && !memory_.empty();
}

void Succession::look(const std::function<void()>& first) {
  Slots visible;
  together(*rank_.group, phase_, [&] {
    if (first) first();
    for (const Sight& sight : look_at(rank_.pool.own(), Replicas::kYes))
      check_weights(sight, rank_.options.engine.threads);
    visible = rank_.pool.visible();
  });
  memory_ = recall(*rank_.group, rank_.options.folder, visible, previous().job, phase_);
  std::erase_if(memory_, [&](const Recalled& recalled) {
    const native::Attempt& attempt = recalled.target.attempt;
    if (std::ranges::find(spoiled_, attempt) != spoiled_.end()) return true;
    if (!recalled.damaged_rank || !previous().admits(attempt)) return false;
    spoiled_.push_back(attempt);
    damage_.push_back(
        fmt::format("step {} is damaged in memory: the snapshot of rank {} fails its checksums",
                    recalled.target.step, *recalled.damaged_rank));
    return true;
  });
}

void Succession::spoil(const native::Attempt& attempt) { spoiled_.push_back(attempt); }

const Recalled* Succession::newest_whole() const {
  const auto found = std::ranges::find_if(memory_, [&](const Recalled& recalled) {
    return recalled.is_whole() && previous().admits(recalled.target.attempt);
  });
  return found == memory_.end() ? nullptr : &*found;
}

// A node may have been lost after it had written its part.
bool Succession::can_be_completed(const Recalled& recalled) {
  if (recalled.is_whole()) return true;
  std::vector<uint64_t> receipts(recalled.ranks.size());
  together(*rank_.group, phase_, [&] {
    if (!rank_.disk.leads) return;
    std::ranges::fill(receipts, 1);
    for (const int rank : ranks_without_receipt(*rank_.store, recalled.target))
      receipts[static_cast<size_t>(rank)] = 0;
  });
  rank_.group->sum(receipts, phase_);
  for (size_t rank = 0; rank < receipts.size(); ++rank) {
    if (receipts[rank] == 0 && !recalled.originals[rank]) return false;
  }
  return std::ranges::find(recalled.originals, true) != recalled.originals.end();
}

std::optional<Error> Succession::settle(std::optional<int64_t> step, bool always) {
  if (memory_.empty()) return std::nullopt;
  together(*rank_.group, phase_, [&] { rank_.pool.await_idle(); });
  look();
  while (true) {
    const Recalled* chosen = nullptr;
    for (const Recalled& recalled : memory_) {
      const Target& target = recalled.target;
      if (!previous().admits(target.attempt) || target.step != step.value_or(target.step)) continue;
      if (recalled.committed || (recalled.at_hand && !always)) return std::nullopt;
      if (can_be_completed(recalled)) {
        chosen = &recalled;
        break;
      }
    }
    if (chosen == nullptr) return std::nullopt;
    const Target target = chosen->target;
    auto failure = problem_of([&] {
      if (!chosen->needs_replicas()) return persist_together(rank_, target, !step, phase_);
      begin();
      rewrite_together(rank_, target, !step, phase_);
    });
    const size_t spoiled = spoiled_.size();
    look();
    if (spoiled_.size() == spoiled) return failure;
  }
}

std::optional<Error> Succession::settle_finite(bool always) {
  const auto bad = std::ranges::find(memory_, true, &Recalled::is_non_finite);
  const auto finite = std::ranges::find(bad, memory_.end(), false, &Recalled::is_non_finite);
  return finite == memory_.end() ? std::nullopt : settle(finite->target.step, always);
}

void Succession::begin() {
  auto [lacks, inherited, has_steps] = rank_.committer.reconcile(previous(), phase_);
  lacks_ = std::move(lacks);
  has_undecided_ = !inherited.empty();
  const Recalled* const newest = newest_whole();
  for (const Recalled& recalled : memory_) {
    const bool is_partial = newest == nullptr || &recalled < newest;
    if (!previous().admits(recalled.target.attempt) || (is_partial && !rank_.options.node_local))
      continue;
    inherited.push_back(recalled.target.attempt);
    has_undecided_ = has_undecided_ || is_partial;
  }
  if (has_undecided_ && !has_steps && newest == nullptr && lineage_.folders < previous().folders) {
    fail(Fault::kDamaged,
         "{} has only a part of a step, and this job has {} of the {} node-local folders that the "
         "last one had. Start again with the missing machines, or with their folders copied to "
         "others; to start anew, use another folder",
         quote(rank_.options.folder), lineage_.folders, previous().folders);
  }
  rank_.tenure.begin(std::move(inherited), phase_);
}

void Succession::rescue(const native::Attempt& attempt) {
  const auto recalled =
      std::ranges::find(memory_, attempt, [](const Recalled& r) { return r.target.attempt; });
  if (recalled != memory_.end() && recalled->needs_replicas()) return;  // No agent writes those.
  if (recalled != memory_.end() && recalled->failed) {
    together(*rank_.group, phase_, [&] {
      if (rank_.disk.leads) quietly([&] { clear_markers(*rank_.store, recalled->target); });
    });
  }
  rank_.backlog.review();  // While the slots still say how the last try went.
  for (const Sight& slot : whole_slots_of(rank_.pool.own(), attempt)) {
    if (slot.slot->request(slot.status.serial, rescue_plea(slot.status))) {
      rank_.backlog.add_inherited(rank_.pool.track(slot, slot.label.taken));
    }
  }
}

void Succession::finish() const {
  rank_.holds_inheritance = false;
  if (!rank_.disk.leads || !foreign_ || previous() == Generation()) return;
  quietly([&] { Pruner(*rank_.store, rank_.options.folder).sweep(previous()); });
}

}  // namespace shardkeep
