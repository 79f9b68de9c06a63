#include "checkpoint/persisting.h"

#include "checkpoint/recall.h"
#include "formats/native/commit.h"
#include "node/slot_store.h"
#include "node/weights.h"

namespace shardkeep {
namespace {

// Collective. This rank's share of the attempt's slots, such that each is some rank's once.
std::vector<Sight> share_out(const Rank& rank, const Target& target, const std::string& phase) {
  std::vector<Sight> own = whole_slots_of(rank.pool.own(), target.attempt, Replicas::kYes);
  WireWriter out;
  for (const Sight& slot : own) out.put(slot.label.rank);
  std::map<int, int> writers;
  for (const Collapsed& sent : gather_distinct(*rank.group, out.take(), phase)) {
    for (WireReader in(sent.bytes); !in.done();) writers.try_emplace(in.get<int>(), sent.ranks[0]);
  }
  if (std::ssize(writers) != target.world_size)
    fail(Fault::kIo, "step {} was not saved: it is no longer in memory", target.step);
  std::erase_if(own, [&](const Sight& slot) {
    return std::exchange(writers[slot.label.rank], -1) != rank.group->rank();
  });
  return own;
}

// Of a dead job's attempt, a rank need have no slot.
bool is_overwritten(const Rank& rank, const Target& target) {
  return rank.tenure.is_own({target.attempt.job, {}}) &&
         whole_slots_of(rank.pool.own(), target.attempt).empty();
}

}  // namespace

void persist_together(Rank& rank, const Target& target, bool rescue, const std::string& phase) {
  Group& group = *rank.group;
  SlotPool& pool = rank.pool;
  const auto problem = problem_of([&] { pool.await_idle(); });
  const std::vector<Sight> slots = whole_slots_of(pool.own(), target.attempt);
  const auto any = [&](Outcome outcome) {
    return std::ranges::any_of(slots, [&](const Sight& s) { return s.status.outcome == outcome; });
  };
  const Votes votes =
      agree(group, phase, problem, {any(Outcome::kCommitted), any(Outcome::kFailed)});
  if (votes[0] != 0) return;
  if (votes[1] != 0) {
    together(group, phase, [&] {
      if (rank.disk.leads) clear_markers(*rank.store, target);
    });
  }
  together(group, phase, [&] {
    std::vector<std::shared_ptr<Ticket>> tickets;
    for (const Sight& slot : slots) {
      // The agent may just have begun a rescue of its own.
      const auto request = [&] {
        return slot.slot->status().snap != Snap::kWhole ||
               slot.slot->request(slot.status.serial, {.awaited = true, .rescue = rescue});
      };
      await_slots({slot.slot}, request, pool.patience());
      tickets.push_back(pool.track(slot, Clock::now()));
    }
    for (const std::shared_ptr<Ticket>& ticket : tickets) {
      ticket->wait(true, pool.patience());
      const auto result = ticket->result();
      if (!result || !result->failure) continue;
      const bool is_overtaken =
          result->outcome == Outcome::kNeedless && result->failure->fault() != Fault::kDisplaced;
      if (!rescue || !is_overtaken) throw Error(*result->failure);
    }
  });
  if (target.node_local && !rank.committer.commit(target, phase) && !rescue)
    fail(Fault::kIo, "step {} was not saved: the node-local folders do not have all of it",
         target.step);
}

void rewrite_together(Rank& rank, const Target& target, bool rescue, const std::string& phase) {
  Group& group = *rank.group;
  Store& store = *rank.store;
  bool is_there = false;
  const auto problem = problem_of([&] {
    rank.pool.await_idle();
    is_there = group.rank() == 0 && is_committed(store, target);
  });
  if (agree(group, phase, problem, {is_there})[0] != 0) return;
  const std::vector<Sight> slots = share_out(rank, target, phase);
  rank.tenure.require_writable(phase);
  Target anew = target;
  anew.attempt = rank.tenure.next_attempt();
  anew.node_local = rank.disk.is_one_of_many();
  anew.mount = rank.options.mount;
  const std::string folder = anew.folder();
  WireWriter out;
  together(group, phase, [&] {
    check_admitted(store, anew);
    store.make_folder(folder);
    for (const Sight& slot : slots) {
      verify_slot(slot, {});
      anew.metrics = slot.label.target.metrics;
      anew.guide = slot.label.target.guide;
      const native::Payload payload = slot.slot->payload(slot.label);
      const native::RankRecord record =
          native::write_rank(store, folder, anew.attempt, payload, rank.options.engine);
      check_weights(slot);
      out.put_text(native::encode_manifest(
          receipt_for(anew, record, {rescue, non_finite_weight(slot)}, payload.index)));
    }
  });
  const std::vector<Collapsed> receipts = gather_distinct(group, out.take(), phase);
  together(group, phase, [&] {
    if (!rank.disk.leads) return;
    const native::Manifest manifest = join_sent_receipts(receipts);
    native::commit(store, folder, manifest, group.rank(), target.replace,
                   [&] { check_admitted(store, anew); });
    record_commit(store, anew.run, manifest);
  });
  if (rank.disk.leads) prune(store, anew, rank.options.terms.retention);
}

void persist_newest(Rank& rank, const std::string& phase) {
  auto& newest = rank.newest;
  if (!newest || newest->requested) return;
  together(*rank.group, phase, [&] {
    if (is_overwritten(rank, newest->target))
      fail(Fault::kIo, "step {} was not saved: it is no longer in memory", newest->target.step);
  });
  (newest->needs_replicas ? rewrite_together : persist_together)(rank, newest->target, false,
                                                                 phase);
  newest->requested = true;
}

void rescue_if_in_memory(Rank& rank, Rank::Newest& snapshot, const std::string& phase) {
  if (rank.options.slots == 1) return;
  if (agree(*rank.group, phase, std::nullopt, {is_overwritten(rank, snapshot.target)})[0] != 0)
    return;
  if (!snapshot.requested)
    (snapshot.needs_replicas ? rewrite_together : persist_together)(rank, snapshot.target, true,
                                                                    phase);
  snapshot.requested = true;
}

bool has_failed_newest(const Rank& rank) {
  if (!rank.newest) return false;
  return std::ranges::any_of(whole_slots_of(rank.pool.own(), rank.newest->target.attempt),
                             &Sight::is_refused);
}

}  // namespace shardkeep
