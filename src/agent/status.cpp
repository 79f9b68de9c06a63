#include "agent/status.h"

#include "node/rescue.h"

namespace shardkeep {
namespace {

std::string state_of(const SlotStatus& status, bool orphaned) {
  if (status.copy == CopyState::kNone) return "empty";
  if (status.copy == CopyState::kDamaged) return "damaged";
  if (status.copy == CopyState::kCopying && !orphaned) return "copying";
  if (status.copy != CopyState::kComplete) return "torn";
  switch (status.outcome) {
    case Outcome::kCommitted:
      return "committed";
    case Outcome::kWritten:
      return "written";
    case Outcome::kSealed:
      return "sealed";
    case Outcome::kNeedless:
      return "stale";
    case Outcome::kFailed:
      return "failed";
    case Outcome::kNone:
      break;
  }
  if (status.stage == Stage::kIdle) return "in memory";
  return status.stage == Stage::kQueued ? "queued" : "persisting";
}

}  // namespace

std::optional<int64_t> NodeStatus::lag_steps() const {
  if (!memory_step) return std::nullopt;
  return std::max<int64_t>(*memory_step - committed_step.value_or(0), 0);
}

NodeStatus status_of(Store& store, Node& node) {
  NodeStatus found{node.path(), node.run()};
  if (const auto connection = node.connect()) found.agent = connection->peer_process();
  const Slots slots = node.slots();
  const std::vector<int64_t> sizes = memory_sizes(slots);
  for (const std::shared_ptr<Slot>& slot : slots) {
    const SlotStatus status = slot->status();
    const bool orphaned = slot->file()->if_unowned();
    SlotSummary summary{sizes[found.slots.size()], orphaned, state_of(status, orphaned)};
    if (status.outcome == Outcome::kFailed) summary.problem = slot->report().message;
    if (const auto header = slot->header(status)) {
      if (header->is_replica && status.copy == CopyState::kComplete) summary.state = "replica";
      summary.rank = header->rank;
      summary.step = header->target.step;
      if (status.is_pending() && status.outcome == Outcome::kNone) {
        found.lag_seconds = std::max(found.lag_seconds, seconds_since(header->taken));
      }
    }
    found.slots.push_back(std::move(summary));
  }
  std::ranges::sort(found.slots, {}, [](const SlotSummary& slot) {
    return std::pair(slot.rank.value_or(INT64_MAX), slot.step);
  });
  for (const std::vector<SlotView>& attempt : by_attempt(look_at(slots))) {
    if (!found.memory_step && is_complete_here(attempt))
      found.memory_step = attempt[0].header.target.step;
  }
  ignore_errors([&] {
    if (found.run.empty()) return;
    const auto newest = native::newest_committed(native::list_steps(store, found.run));
    if (newest) found.committed_step = newest->step;
  });
  return found;
}

}  // namespace shardkeep
