#include "checkpoint/recall.h"

#include <map>
#include <set>

#include "base/wire.h"
#include "node/weights.h"

namespace shardkeep {
namespace {

// The same on all ranks of a node, as long as no status changes.
std::string encode_sights(std::vector<Sight> sights) {
  std::ranges::sort(sights, {}, [](const Sight& sight) {
    return std::tuple(sight.attempt().job, sight.attempt().serial, sight.label.rank,
                      sight.label.is_replica);
  });
  WireWriter out;
  for (const Sight& sight : sights) {
    const auto& [slot, status, label] = sight;
    const Target& target = label.target;
    put_attempt(out, target.attempt);
    out.put(target.step);
    out.put(target.world_size);
    out.put(static_cast<int>(target.replace));
    out.put(target.node_local ? 1 : 0);
    out.put(label.rank);
    out.put(label.is_replica ? 1 : 0);
    out.put(static_cast<int>(status.snap));
    out.put(static_cast<int>(status.outcome));
    out.put(sight.finding().is_non_finite() ? 1 : 0);
    std::string weight;
    holds([&] { weight = non_finite_weight(sight); });
    out.put_text(weight);
  }
  return out.take();
}

}  // namespace

std::vector<Recalled> recall(Group& group, const std::string& run, const Slots& visible,
                             uint64_t job, const std::string& phase) {
  struct Tally {
    Recalled recalled;
    size_t complete_views = 0;
  };
  std::map<std::string, Tally> tallies;
  const auto views = gather_distinct(group, encode_sights(look_at(visible, Replicas::kYes)), phase);
  for (const Collapsed& view : views) {
    std::map<std::string, std::set<int>> whole;
    for (WireReader in(view.bytes); !in.done();) {
      Target target{run, get_attempt(in), in.get(), in.get<int>(), in.get<Replace>()};
      target.node_local = in.get<bool>();
      const int rank = in.get<int>();
      const auto is_replica = in.get<bool>();
      const auto snap = in.get<Snap>();
      const auto outcome = in.get<Outcome>();
      const std::string key = target.attempt.text();
      auto& [recalled, complete_views] = tallies[key];
      recalled.target = target;
      if (in.get<bool>()) recalled.is_non_finite = true;
      if (const auto weight = in.get_text(); !weight.empty()) recalled.non_finite = weight;
      recalled.ranks.resize(static_cast<size_t>(target.world_size));
      recalled.originals.resize(recalled.ranks.size());
      recalled.committed = recalled.committed || outcome == Outcome::kCommitted;
      recalled.failed = recalled.failed || outcome == Outcome::kFailed;
      if (snap == Snap::kDamaged) recalled.damaged_rank = rank;
      if (snap != Snap::kWhole) continue;
      recalled.ranks.at(static_cast<size_t>(rank)) = true;
      if (!is_replica) recalled.originals.at(static_cast<size_t>(rank)) = true;
      if (whole[key].insert(rank).second && std::ssize(whole[key]) == target.world_size)
        recalled.at_hand = ++complete_views == views.size();
    }
  }
  std::vector<Recalled> all;
  all.reserve(tallies.size());
  for (auto& [key, tally] : tallies) {
    Recalled& recalled = all.emplace_back(std::move(tally.recalled));
    if (!recalled.is_whole()) continue;
    recalled.damaged_rank.reset();  // A replica stands in for it.
    recalled.at_hand = recalled.at_hand || group.has_links();
  }
  std::ranges::sort(all, std::greater(), [&](const Recalled& recalled) {
    const native::Attempt& attempt = recalled.target.attempt;
    return std::tuple(recalled.target.step, attempt.job == job, attempt.job, attempt.serial);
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

std::vector<Sight> whole_slots_of(const Slots& slots, const native::Attempt& attempt,
                                  Replicas replicas) {
  std::vector<Sight> sights = look_at(slots, replicas);
  std::erase_if(sights, [&](const Sight& s) { return s.attempt() != attempt || !s.is_whole(); });
  return sights;
}

}  // namespace shardkeep
