#include "agent/clean.h"

#include "node/persister.h"
#include "node/rescue.h"
#include "run/generation.h"

namespace shardkeep {
namespace {

using Result = Cleaning::Result;

bool all_orphaned(const Slots& slots) {
  return std::ranges::all_of(slots, [](const auto& slot) { return slot->file()->if_unowned(); });
}

// A slot of the newest complete step, if storage has refused that step.
std::optional<SlotView> what_would_be_lost(const std::vector<SlotView>& views) {
  for (const std::vector<SlotView>& attempt : by_attempt(views)) {
    if (!is_complete_here(attempt)) continue;
    const auto refused = std::ranges::find_if(attempt, &SlotView::is_refused);
    return refused == attempt.end() ? std::nullopt : std::optional(*refused);
  }
  return std::nullopt;
}

// Describes a replica of the newest step that may be needed. Empty if storage shows that none is.
std::string needed_replica(Store& store, const Slots& slots) {
  std::vector<SlotView> replicas = look_at(slots, Replicas::kYes);
  std::erase_if(replicas,
                [](const SlotView& s) { return !s.header.is_replica || !s.is_complete(); });
  if (replicas.empty()) return "";
  const SaveAttempt target = replicas[0].header.target;
  std::erase_if(replicas, [&](const SlotView& s) { return s.attempt() != target.attempt; });
  ignore_errors([&] {
    const auto generation = read_generation(store, target.run);
    if (!generation) check_mounted(target.run, target.mount);
    const bool is_spent = !generation || !generation->admits(target.attempt) ||
                          is_committed(store, target) || is_overtaken(store, target);
    const std::vector<int> missing = ranks_without_receipt(store, target);
    std::erase_if(replicas, [&](const SlotView& s) {
      return is_spent || !std::ranges::binary_search(missing, s.header.rank);
    });
  });
  if (replicas.empty()) return "";
  return fmt::format(
      "its replica of rank {} may be all that is left of that rank's part of step {}",
      replicas[0].header.rank, target.step);
}

// Returns kUnderWay if a job takes the slots over meanwhile, or if the agent does not move.
Rescue rescue_newest(const std::shared_ptr<Store>& store, Node& node, const std::string& run,
                     const std::function<void()>& poll) {
  const auto start = Clock::now();
  std::optional<Persister> persister;
  Heartbeat heartbeat;
  while (true) {
    const Slots slots = node.slots();
    if (!all_orphaned(slots)) return Rescue::kUnderWay;
    notice_orphans(slots);
    const std::vector<SlotView> views = look_at(slots);
    const Rescue state = rescue(views, start);
    if (state != Rescue::kUnderWay) return state;
    if (heartbeat.silence(slots) > views[0].header.policy.timeout) return state;
    if (!persister) {
      if (auto lock = node.try_become_agent(run))
        persister.emplace(store, [&] { return node.slots(); }, std::move(lock));
    }
    if (persister) persister->poke();
    if (poll) poll();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace

Cleaning clean(const std::shared_ptr<Store>& store, Node& node, const CleanOptions& options) {
  Cleaning cleaning{node.run()};
  Rescue state =
      options.dry_run ? Rescue::kSafe : rescue_newest(store, node, cleaning.run, options.poll);
  const Slots slots = node.slots();
  const auto loss = what_would_be_lost(look_at(slots));
  if (options.dry_run && loss && loss->status.outcome == Outcome::kFailed) state = Rescue::kFailed;
  for (const int64_t size : memory_sizes(slots)) cleaning.bytes += size;
  const std::string replica = needed_replica(*store, slots);
  if (!all_orphaned(slots)) {
    cleaning.result = Result::kInUse;
  } else if (state == Rescue::kUnderWay) {
    cleaning.result = Result::kKept;
    cleaning.problem = "its agent does not answer; end that process first";
  } else if (state == Rescue::kFailed && !options.force) {
    cleaning.result = Result::kKept;
    cleaning.problem = newest_failure(look_at(slots));
  } else if (loss && !options.force) {
    cleaning.result = Result::kKept;
    cleaning.problem = fmt::format("step {} is only in memory: {}", loss->header.target.step,
                                   loss->slot->report().message);
  } else if (!replica.empty() && !options.force) {
    cleaning.result = Result::kKept;
    cleaning.problem = replica + "; restore the run first";
  } else {
    cleaning.problem = replica;
    if (loss) {
      cleaning.problem =
          fmt::format("step {} {} lost: {}", loss->header.target.step,
                      options.dry_run ? "would be" : "is", loss->slot->report().message);
    }
    if (options.dry_run) return cleaning;
    cleaning.bytes = node.remove_orphans(slots);
    if (!node.dissolve() && slots.empty()) cleaning.result = Result::kInUse;
  }
  return cleaning;
}

}  // namespace shardkeep
