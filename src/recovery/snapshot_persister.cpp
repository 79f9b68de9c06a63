#include "recovery/snapshot_persister.h"

#include "commit/by_ranks.h"
#include "node/slot_store.h"
#include "node/weights.h"
#include "staging/inventory.h"

namespace shardkeep {
namespace {

[[noreturn]] void fail_not_in_memory(const SaveAttempt& target) {
  fail(Fault::kIo, "step {} was not saved: it is no longer in memory", target.step);
}

}  // namespace

// The slots and replicas that this rank is to write, such that each part is written once.
std::vector<SlotView> SnapshotPersister::distribute_slots(const SaveAttempt& target,
                                                          const Phase& phase) const {
  std::vector<SlotView> own = complete_slots_of(pool_.own(), target.attempt, Replicas::kYes);
  WireWriter out;
  for (const SlotView& slot : own) out.put(slot.header.rank);
  std::map<int, int> writers;
  for (const Collapsed& sent : gather_distinct(job_.group, out.take(), phase)) {
    for (WireReader in(sent.bytes); !in.done();) writers.try_emplace(in.get<int>(), sent.ranks[0]);
  }
  if (std::ssize(writers) != target.world_size) fail_not_in_memory(target);
  std::erase_if(own, [&](const SlotView& slot) {
    return std::exchange(writers[slot.header.rank], -1) != job_.group.rank();
  });
  return own;
}

// A rank has a slot for each attempt of its own job, but need have none for a dead job's.
bool SnapshotPersister::is_overwritten(const SaveAttempt& target) const {
  return lease_.is_own(target.attempt.job) &&
         complete_slots_of(pool_.own(), target.attempt).empty();
}

void SnapshotPersister::persist_by_agents(const SaveAttempt& target, bool rescue,
                                          const Phase& phase) {
  const auto problem = capture_error([&] { pool_.await_idle(); });
  const std::vector<SlotView> slots = complete_slots_of(pool_.own(), target.attempt);
  const auto any_has = [&](Outcome outcome) {
    return std::ranges::any_of(slots,
                               [&](const SlotView& s) { return s.status.outcome == outcome; });
  };
  struct Votes {
    Vote committed, failed;
  };
  const Votes before =
      agree(job_.group, phase, problem,
            Votes{.committed = any_has(Outcome::kCommitted), .failed = any_has(Outcome::kFailed)});
  if (before.committed) return;
  if (before.failed) job_.in_each_folder(phase, [&] { clear_markers(*job_.store, target); });
  run_collectively(job_.group, phase, [&] {
    std::vector<std::shared_ptr<PersistFuture>> futures;
    for (const SlotView& slot : slots) {
      // The request is refused while the agent is busy with a rescue of its own.
      const auto request = [&] {
        return slot.slot->status().copy != CopyState::kComplete ||
               slot.slot->request(slot.status.serial, {.awaited = true, .rescue = rescue});
      };
      await_slots({slot.slot}, request, pool_.wait_options());
      futures.push_back(pool_.track(slot, Clock::now()));
    }
    for (const std::shared_ptr<PersistFuture>& future : futures) {
      future->wait(true, pool_.wait_options());
      const auto result = future->result();
      if (!result || !result->failure) continue;
      const bool is_overtaken =
          result->outcome == Outcome::kNeedless && result->failure->fault() != Fault::kDisplaced;
      if (!rescue || !is_overtaken) throw Error(*result->failure);
    }
  });
  if (target.node_local && !commit_.commit_sealed(target, phase) && !rescue)
    fail(Fault::kIo, "step {} was not saved: the node-local folders do not have all of it",
         target.step);
}

void SnapshotPersister::persist_by_ranks(const SaveAttempt& target, Purpose purpose,
                                         const Phase& phase) {
  Store& store = *job_.store;
  bool is_stored = false;
  const auto problem = capture_error([&] {
    pool_.await_idle();
    is_stored = job_.group.rank() == 0 && is_committed(store, target);
  });
  if (on_any_rank(job_.group, phase, is_stored, problem)) return;
  const std::vector<SlotView> slots = distribute_slots(target, phase);
  lease_.require_writable(phase);
  SaveAttempt anew = lease_.new_attempt(target);
  RankCommit commit{anew.folder(), anew.attempt, anew.replace};
  for (const SlotView& slot : slots) commit.ranks.push_back(slot.header.rank);
  commit.write = [&] {
    check_admitted(store, anew);
    store.make_folder(commit.folder);
    std::vector<native::Manifest> receipts;
    for (const SlotView& slot : slots) {
      verify_slot(slot, {});
      anew.metrics = slot.header.target.metrics;
      anew.guide = slot.header.target.guide;
      const native::Payload payload = slot.payload();
      const native::RankRecord record =
          native::write_rank(store, commit.folder, anew.attempt, payload, job_.options.io);
      check_weights(slot);
      receipts.push_back(receipt_for(
          anew, record, {purpose == Purpose::kRescue, non_finite_weight(slot)}, payload.index));
    }
    return receipts;
  };
  commit.fence = [&] { check_admitted(store, anew); };
  commit.committed = [&](const native::Manifest& done) { record_commit(store, anew.run, done); };
  write_and_commit(job_, commit, phase);
  if (job_.domain.leads) prune(store, anew, job_.options.policy.retention);
}

void SnapshotPersister::persist(const SaveAttempt& target, bool needs_replicas, Purpose purpose,
                                const Phase& phase) {
  needs_replicas ? persist_by_ranks(target, purpose, phase)
                 : persist_by_agents(target, purpose == Purpose::kRescue, phase);
}

void SnapshotPersister::persist_newest(const Phase& phase) {
  const std::optional<TrackedSnapshot>& newest = tracker_.newest();
  if (!newest || newest->is_requested) return;
  run_collectively(job_.group, phase, [&] {
    if (is_overwritten(newest->target)) fail_not_in_memory(newest->target);
  });
  persist(newest->target, newest->needs_replicas, Purpose::kSave, phase);
  tracker_.persist_requested(newest->target.attempt);
}

void SnapshotPersister::rescue_previous(const Phase& phase) {
  const std::optional<TrackedSnapshot>& previous = tracker_.previous();
  if (!previous || job_.options.slots == 1) return;
  if (on_any_rank(job_.group, phase, is_overwritten(previous->target))) return;
  if (!previous->is_requested)
    persist(previous->target, previous->needs_replicas, Purpose::kRescue, phase);
  tracker_.persist_requested(previous->target.attempt);
}

}  // namespace shardkeep
