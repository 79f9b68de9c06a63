#include "node/rescue.h"

namespace shardkeep {
namespace {

bool any_has(const std::vector<SlotView>& views, Outcome outcome) {
  return std::ranges::any_of(views, [&](const SlotView& s) { return s.status.outcome == outcome; });
}

bool any_moving(const std::vector<SlotView>& views) {
  return std::ranges::any_of(views, [](const SlotView& s) {
    return s.status.is_moving() && s.status.copy != CopyState::kCopying;
  });
}

bool any_non_finite(const std::vector<SlotView>& views) {
  return std::ranges::any_of(views, [](const SlotView& s) { return s.finding().is_non_finite(); });
}

// A run that was not in its place at the last try may have been put back.
bool may_be_back(const std::vector<SlotView>& views, Clock::time_point retry_before) {
  return std::ranges::all_of(views, [&](const SlotView& view) {
    const Report report = view.slot->report();
    return !view.status.is_pending() && report.fault == Fault::kDisplaced &&
           report.decided < retry_before;
  });
}

void request_all(const std::vector<SlotView>& views) {
  for (const SlotView& view : views)
    view.slot->request(view.status.serial, rescue_flags(view.status));
}

}  // namespace

PersistFlags rescue_flags(const SlotStatus& status) {
  return {.rescue = status.stage == Stage::kIdle || status.flags.rescue};
}

std::vector<std::vector<SlotView>> by_attempt(const std::vector<SlotView>& views) {
  std::vector<std::vector<SlotView>> attempts;
  for (const SlotView& view : views) {
    auto found = std::ranges::find(attempts, view.attempt(),
                                   [](const auto& attempt) { return attempt[0].attempt(); });
    if (found == attempts.end()) found = attempts.emplace(found);
    found->push_back(view);
  }
  return attempts;
}

bool is_complete_here(const std::vector<SlotView>& attempt) {
  return std::ranges::count_if(attempt, &SlotView::is_complete) == attempt.at(0).header.local_ranks;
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
  const std::vector<SlotView> dead = look_at(orphans);
  for (const std::vector<SlotView>& attempt : by_attempt(look_at(slots))) {
    const auto will_never_write = [&](const SlotView& gone) {
      const auto is_its = [&](const SlotView& view) {
        return view.header.rank == gone.header.rank;
      };
      return gone.attempt().job == attempt[0].attempt().job &&
             std::ranges::none_of(attempt, is_its);
    };
    if (std::ranges::none_of(dead, will_never_write)) continue;
    for (const SlotView& view : attempt) view.slot->unawait(view.status.serial);
  }
  return orphans.size();
}

Rescue rescue(const std::vector<SlotView>& views, Clock::time_point retry_before) {
  Rescue settled = any_moving(views) ? Rescue::kUnderWay : Rescue::kSafe;
  int seen = 0;
  bool wants_finite = false;
  for (const std::vector<SlotView>& attempt : by_attempt(views)) {
    ++seen;
    // After a step that is not finite, the job will go on from the one before.
    if (any_has(attempt, Outcome::kCommitted)) {
      wants_finite = seen == 1 && any_non_finite(attempt);
      if (wants_finite) continue;
      break;
    }
    if (wants_finite && any_non_finite(attempt)) break;
    if (!is_complete_here(attempt)) continue;
    if (any_has(attempt, Outcome::kNeedless)) {
      if (!may_be_back(attempt, retry_before)) continue;
      request_all(attempt);
      return Rescue::kUnderWay;
    }
    if (any_moving(attempt)) return Rescue::kUnderWay;
    const SlotHeader& header = attempt[0].header;
    const bool alone = header.local_ranks == header.target.world_size;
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

std::string newest_failure(const std::vector<SlotView>& views) {
  for (const auto& [slot, status, header] : views) {
    if (status.outcome != Outcome::kFailed || status.copy != CopyState::kComplete) continue;
    return fmt::format("step {} is only in memory: {}", header.target.step, slot->report().message);
  }
  return "its newest step is only in memory";
}

void join_rescues(Store& store, const std::vector<SlotView>& views) {
  for (const std::vector<SlotView>& attempt : by_attempt(views)) {
    const SaveAttempt& target = attempt[0].header.target;
    const auto is_idle = [](const SlotView& view) { return view.status.stage == Stage::kIdle; };
    if (attempt[0].header.local_ranks == target.world_size || !is_complete_here(attempt) ||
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
