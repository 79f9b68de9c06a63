#include "staging/inventory.h"

#include <map>
#include <set>

#include "base/wire.h"
#include "node/weights.h"

namespace shardkeep {
namespace {

// The same on all ranks of a node, as long as no status changes.
std::string encode_views(std::vector<SlotView> views) {
  std::ranges::sort(views, {}, [](const SlotView& view) {
    return std::tuple(view.attempt().job, view.attempt().serial, view.header.rank,
                      view.header.is_replica);
  });
  WireWriter out;
  for (const SlotView& view : views) {
    const auto& [slot, status, header] = view;
    const SaveAttempt& target = header.target;
    put_attempt(out, target.attempt);
    out.put(target.step);
    out.put(target.world_size);
    out.put(static_cast<int>(target.replace));
    out.put(target.node_local ? 1 : 0);
    out.put(header.rank);
    out.put(header.is_replica ? 1 : 0);
    out.put(static_cast<int>(status.copy));
    out.put(static_cast<int>(status.outcome));
    out.put(view.finding().is_non_finite() ? 1 : 0);
    std::string weight;
    passes([&] { weight = non_finite_weight(view); });
    out.put_text(weight);
  }
  return out.take();
}

}  // namespace

std::vector<HeldAttempt> take_inventory(Group& group, const std::string& run, const Slots& visible,
                                        uint64_t job, const Phase& phase) {
  struct Tally {
    HeldAttempt held;
    size_t complete_views = 0;
  };
  std::map<std::string, Tally> tallies;
  const auto views = gather_distinct(group, encode_views(look_at(visible, Replicas::kYes)), phase);
  for (const Collapsed& view : views) {
    std::map<std::string, std::set<int>> whole;
    for (WireReader in(view.bytes); !in.done();) {
      SaveAttempt target{run, get_attempt(in), in.get(), in.get<int>(), in.get<Replace>()};
      target.node_local = in.get<bool>();
      const int rank = in.get<int>();
      const auto is_replica = in.get<bool>();
      const auto copy = in.get<CopyState>();
      const auto outcome = in.get<Outcome>();
      const std::string key = target.attempt.text();
      auto& [held, complete_views] = tallies[key];
      held.target = target;
      if (in.get<bool>()) held.is_non_finite = true;
      if (const auto weight = in.get_text(); !weight.empty()) held.non_finite = weight;
      held.ranks.resize(static_cast<size_t>(target.world_size));
      held.originals.resize(held.ranks.size());
      held.committed = held.committed || outcome == Outcome::kCommitted;
      held.failed = held.failed || outcome == Outcome::kFailed;
      if (copy == CopyState::kDamaged) held.damaged_rank = rank;
      if (copy != CopyState::kComplete) continue;
      held.ranks.at(static_cast<size_t>(rank)) = true;
      if (!is_replica) held.originals.at(static_cast<size_t>(rank)) = true;
      if (whole[key].insert(rank).second && std::ssize(whole[key]) == target.world_size)
        held.is_readable = ++complete_views == views.size();
    }
  }
  std::vector<HeldAttempt> all;
  all.reserve(tallies.size());
  for (auto& [key, tally] : tallies) {
    HeldAttempt& held = all.emplace_back(std::move(tally.held));
    if (!held.is_complete()) continue;
    held.damaged_rank.reset();  // A replica stands in for it.
    held.is_readable = held.is_readable || group.has_links();
  }
  std::ranges::sort(all, std::greater(), [&](const HeldAttempt& held) {
    const native::Attempt& attempt = held.target.attempt;
    return std::tuple(held.target.step, attempt.job == job, attempt.job, attempt.serial);
  });
  return all;
}

native::Manifest join_sent_receipts(const std::vector<Collapsed>& messages) {
  std::vector<native::Manifest> receipts;
  for (const Collapsed& sent : messages) {
    for (WireReader in(sent.bytes); !in.done();)
      receipts.push_back(native::decode_manifest(in.get_text(), "a receipt"));
  }
  return receipts.empty() ? native::Manifest() : join_receipts(std::move(receipts));
}

std::vector<SlotView> complete_slots_of(const Slots& slots, const native::Attempt& attempt,
                                        Replicas replicas) {
  std::vector<SlotView> views = look_at(slots, replicas);
  std::erase_if(views,
                [&](const SlotView& s) { return s.attempt() != attempt || !s.is_complete(); });
  return views;
}

}  // namespace shardkeep
