#include "node/rescue.h"

namespace shardkeep {
namespace {

bool any_has(const std::vector<Sight>& sights, Outcome outcome) {
  return std::ranges::any_of(sights, [&](const Sight& s) { return s.status.outcome == outcome; });
}

bool any_moving(const std::vector<Sight>& sights) {
  return std::ranges::any_of(sights, [](const Sight& s) {
    return s.status.is_moving() && s.status.snap != Snap::kCopying;
  });
}

bool any_non_finite(const std::vector<Sight>& sights) {
  return std::ranges::any_of(sights, [](const Sight& s) { return s.finding().is_non_finite(); });
}

// A run that was not in its place at the last try may have been put back.
bool may_be_back(const std::vector<Sight>& sights, Clock::time_point retry_before) {
  return std::ranges::all_of(sights, [&](const Sight& sight) {
    const Report report = sight.slot->report();
    return !sight.status.is_pending() && report.fault == Fault::kDisplaced &&
           report.decided < retry_before;
  });
}

void request_all(const std::vector<Sight>& sights) {
  for (const Sight& sight : sights)
    sight.slot->request(sight.status.serial, rescue_plea(sight.status));
}

}  // namespace

Plea rescue_plea(const SlotStatus& status) {
  return {.rescue = status.stage == Stage::kIdle || status.plea.rescue};
}

std::vector<std::vector<Sight>> by_attempt(const std::vector<Sight>& sights) {
  std::vector<std::vector<Sight>> attempts;
  for (const Sight& sight : sights) {
    auto found = std::ranges::find(attempts, sight.attempt(),
                                   [](const auto& attempt) { return attempt[0].attempt(); });
    if (found == attempts.end()) found = attempts.emplace(found);
    found->push_back(sight);
  }
  return attempts;
}

bool is_whole_here(const std::vector<Sight>& attempt) {
  return std::ranges::count_if(attempt, &Sight::is_whole) == attempt.at(0).label.local_ranks;
}

size_t notice_orphans(const Slots& slots) {
  Slots orphans;
  for (const std::shared_ptr<Slot>& slot : slots) {
    slot->file()->if_unowned([&] {
      slot->orphan();
      if (!slot->file()->is_removed()) orphans.push_back(slot);  // Or its owner has dropped it.
    });
  }
  if (orphans.empty()) return 0;
  const std::vector<Sight> dead = look_at(orphans);
  for (const std::vector<Sight>& attempt : by_attempt(look_at(slots))) {
    const auto will_never_write = [&](const Sight& gone) {
      const auto is_its = [&](const Sight& sight) { return sight.label.rank == gone.label.rank; };
      return gone.attempt().job == attempt[0].attempt().job &&
             std::ranges::none_of(attempt, is_its);
    };
    if (std::ranges::none_of(dead, will_never_write)) continue;
    for (const Sight& sight : attempt) sight.slot->unawait(sight.status.serial);
  }
  return orphans.size();
}

Rescue rescue(const std::vector<Sight>& sights, Clock::time_point retry_before) {
  Rescue settled = any_moving(sights) ? Rescue::kUnderWay : Rescue::kSafe;
  int seen = 0;
  bool wants_finite = false;
  for (const std::vector<Sight>& attempt : by_attempt(sights)) {
    ++seen;
    // After a step that is not finite, the job will go on from the one before.
    if (any_has(attempt, Outcome::kCommitted)) {
      wants_finite = seen == 1 && any_non_finite(attempt);
      if (wants_finite) continue;
      break;
    }
    if (wants_finite && any_non_finite(attempt)) break;
    if (!is_whole_here(attempt)) continue;
    if (any_has(attempt, Outcome::kNeedless)) {
      if (!may_be_back(attempt, retry_before)) continue;
      request_all(attempt);
      return Rescue::kUnderWay;
    }
    if (any_moving(attempt)) return Rescue::kUnderWay;
    const Label& label = attempt[0].label;
    const bool alone = label.local_ranks == label.target.world_size;
    bool failed = false;
    bool due = false;
    for (const auto& [slot, status, unused] : attempt) {
      const bool written = status.outcome == Outcome::kWritten;
      if ((written && !alone) || status.outcome == Outcome::kSealed) continue;
      failed = true;
      if (status.is_pending()) continue;  // A write is stuck on it.
      due = due || written || status.stage == Stage::kIdle || slot->report().decided < retry_before;
    }
    if (due) {
      request_all(attempt);
      return Rescue::kUnderWay;
    }
    if (failed && settled == Rescue::kSafe) settled = Rescue::kFailed;
    if (alone) break;
    // Other nodes may lack this one. But no rank begins a snapshot before all have the one before.
    if (seen > 1) break;
  }
  return settled;
}

std::string newest_failure(const std::vector<Sight>& sights) {
  for (const auto& [slot, status, label] : sights) {
    if (status.outcome != Outcome::kFailed || status.snap != Snap::kWhole) continue;
    return fmt::format("step {} is only in memory: {}", label.target.step, slot->report().message);
  }
  return "its newest step is only in memory";
}

void join_rescues(Store& store, const std::vector<Sight>& sights) {
  for (const std::vector<Sight>& attempt : by_attempt(sights)) {
    const Target& target = attempt[0].label.target;
    const auto is_idle = [](const Sight& sight) { return sight.status.stage == Stage::kIdle; };
    if (attempt[0].label.local_ranks == target.world_size || !is_whole_here(attempt) ||
        !std::ranges::all_of(attempt, is_idle)) {
      continue;
    }
    const auto is_begun = [&](const native::FileName& file) {
      return file.attempt == target.attempt;
    };
    if (std::ranges::any_of(native::list_files(store, target.folder()), is_begun)) {
      request_all(attempt);
    }
  }
}

}  // namespace shardkeep
