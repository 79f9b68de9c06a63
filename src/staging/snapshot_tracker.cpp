#include "staging/snapshot_tracker.h"

namespace shardkeep {

void SnapshotTracker::set_newest(std::optional<TrackedSnapshot> snapshot) {
  newest_ = std::move(snapshot);
  pool_.keep(newest_ ? std::optional(newest_->target.attempt) : std::nullopt);
}

std::string SnapshotTracker::fingerprint() const {
  return newest_ ? fmt::format("{} {}", newest_->target.attempt.text(), newest_->is_requested) : "";
}

void SnapshotTracker::copy_begun() {
  previous_ = newest_;
  was_finite_ = was_finite_ || (newest_ && !newest_->is_non_finite);
}

void SnapshotTracker::copy_accepted(const SaveAttempt& target, bool persist) {
  set_newest(TrackedSnapshot{.target = target, .is_requested = persist});
}

void SnapshotTracker::persist_requested(const native::Attempt& attempt) {
  for (std::optional<TrackedSnapshot>* snapshot : {&newest_, &previous_}) {
    if (*snapshot && (*snapshot)->target.attempt == attempt) (*snapshot)->is_requested = true;
  }
}

void SnapshotTracker::found_non_finite() {
  if (newest_) newest_->is_non_finite = true;
}

void SnapshotTracker::realign(const Phase& phase) {
  WireWriter own;
  if (newest_) put_attempt(own, newest_->target.attempt);
  if (previous_) put_attempt(own, previous_->target.attempt);
  const std::vector<Collapsed> offers = gather_distinct(job_.group, own.take(), phase);
  const auto all_have = [&](const std::optional<TrackedSnapshot>& snapshot) {
    return snapshot && std::ranges::all_of(offers, [&](const Collapsed& offer) {
             for (WireReader in(offer.bytes); !in.done();) {
               if (get_attempt(in) == snapshot->target.attempt) return true;
             }
             return false;
           });
  };
  const std::optional<TrackedSnapshot> dropped = all_have(newest_) ? std::nullopt : newest_;
  if (dropped) set_newest(all_have(previous_) ? previous_ : std::nullopt);
  previous_.reset();
  const bool is_unrequested = on_any_rank(job_.group, phase, newest_ && !newest_->is_requested);
  if (newest_) newest_->is_requested = !is_unrequested;
  if (dropped && !dropped->is_requested) {
    job_.options.log(Level::kWarning,
                     fmt::format("step {} is dropped from memory, since not every rank has it",
                                 dropped->target.step));
  }
}

}  // namespace shardkeep
