#include "recovery/snapshot_persister.h"

#include "native/commit.h"
#include "node/slot_store.h"
#include "node/weights.h"
#include "staging/inventory.h"

namespace shardkeep {
namespace {

// Collective. This rank's share of the attempt's slots, such that each is some rank's once.
std::vector<SlotView> share_out(const Rank& rank, const SaveAttempt& target,
                                const std::string& phase) {
  std::vector<SlotView> own = complete_slots_of(rank.pool.own(), target.attempt, Replicas::kYes);
  WireWriter out;
  for (const SlotView& slot : own) out.put(slot.header.rank);
  std::map<int, int> writers;
  for (const Collapsed& sent : gather_distinct(*rank.group, out.take(), phase)) {
    for (WireReader in(sent.bytes); !in.done();) writers.try_emplace(in.get<int>(), sent.ranks[0]);
  }
  if (std::ssize(writers) != target.world_size)
    fail(Fault::kIo, "step {} was not saved: it is no longer in memory", target.step);
  std::erase_if(own, [&](const SlotView& slot) {
    return std::exchange(writers[slot.header.rank], -1) != rank.group->rank();
  });
  return own;
}

// Of a dead job's attempt, a rank need have no slot.
bool is_overwritten(const Rank& rank, const SaveAttempt& target) {
  return rank.lease.is_own({target.attempt.job, {}}) &&
         complete_slots_of(rank.pool.own(), target.attempt).empty();
}

}  // namespace

void persist_together(Rank& rank, const SaveAttempt& target, bool rescue,
                      const std::string& phase) {
  Group& group = *rank.group;
  SlotPool& pool = rank.pool;
  const auto problem = capture_error([&] { pool.await_idle(); });
  const std::vector<SlotView> slots = complete_slots_of(pool.own(), target.attempt);
  const auto any = [&](Outcome outcome) {
    return std::ranges::any_of(slots,
                               [&](const SlotView& s) { return s.status.outcome == outcome; });
  };
  const Votes votes =
      agree(group, phase, problem, {any(Outcome::kCommitted), any(Outcome::kFailed)});
  if (votes[0] != 0) return;
  if (votes[1] != 0) {
    run_collectively(group, phase, [&] {
      if (rank.domain.leads) clear_markers(*rank.store, target);
    });
  }
  run_collectively(group, phase, [&] {
    std::vector<std::shared_ptr<PersistFuture>> futures;
    for (const SlotView& slot : slots) {
      // The agent may just have begun a rescue of its own.
      const auto request = [&] {
        return slot.slot->status().copy != CopyState::kComplete ||
               slot.slot->request(slot.status.serial, {.awaited = true, .rescue = rescue});
      };
      await_slots({slot.slot}, request, pool.wait_options());
      futures.push_back(pool.track(slot, Clock::now()));
    }
    for (const std::shared_ptr<PersistFuture>& future : futures) {
      future->wait(true, pool.wait_options());
      const auto result = future->result();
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

void rewrite_together(Rank& rank, const SaveAttempt& target, bool rescue,
                      const std::string& phase) {
  Group& group = *rank.group;
  Store& store = *rank.store;
  bool is_there = false;
  const auto problem = capture_error([&] {
    rank.pool.await_idle();
    is_there = group.rank() == 0 && is_committed(store, target);
  });
  if (agree(group, phase, problem, {is_there})[0] != 0) return;
  const std::vector<SlotView> slots = share_out(rank, target, phase);
  rank.lease.require_writable(phase);
  SaveAttempt anew = target;
  anew.attempt = rank.lease.next_attempt();
  anew.node_local = rank.domain.is_one_of_many();
  anew.mount = rank.options.mount;
  const std::string folder = anew.folder();
  WireWriter out;
  run_collectively(group, phase, [&] {
    check_admitted(store, anew);
    store.make_folder(folder);
    for (const SlotView& slot : slots) {
      verify_slot(slot, {});
      anew.metrics = slot.header.target.metrics;
      anew.guide = slot.header.target.guide;
      const native::Payload payload = slot.slot->payload(slot.header);
      const native::RankRecord record =
          native::write_rank(store, folder, anew.attempt, payload, rank.options.io);
      check_weights(slot);
      out.put_text(native::encode_manifest(
          receipt_for(anew, record, {rescue, non_finite_weight(slot)}, payload.index)));
    }
  });
  const std::vector<Collapsed> receipts = gather_distinct(group, out.take(), phase);
  run_collectively(group, phase, [&] {
    if (!rank.domain.leads) return;
    const native::Manifest manifest = join_sent_receipts(receipts);
    native::commit(store, folder, manifest, group.rank(), target.replace,
                   [&] { check_admitted(store, anew); });
    record_commit(store, anew.run, manifest);
  });
  if (rank.domain.leads) prune(store, anew, rank.options.policy.retention);
}

void persist_newest(Rank& rank, const std::string& phase) {
  auto& newest = rank.newest;
  if (!newest || newest->requested) return;
  run_collectively(*rank.group, phase, [&] {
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
  return std::ranges::any_of(complete_slots_of(rank.pool.own(), rank.newest->target.attempt),
                             &SlotView::is_refused);
}

}  // namespace shardkeep
