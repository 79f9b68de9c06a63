#include "recovery/run_lease.h"

#include <ctime>

#include "base/text.h"

namespace shardkeep {

LatestGeneration RunLease::claim(const Phase& phase) {
  const CheckpointerOptions& options = job_.options;
  is_held_ = is_written_ = false;
  commit_.await_same_view(phase);
  const auto problem = capture_error([&] {
    if (!job_.domain.leads) return;
    if (lock_) {
      lock_->renew();
    } else {
      lock_.emplace(job_.store, options.folder, options.mount, options.policy.timeout);
    }
  });
  // Rank 0 chooses. With the time, the number also rises past that of a generation which is gone.
  struct Votes {
    Vote job, time;
  } chosen;
  if (job_.group.rank() == 0)
    chosen = {native::Attempt::first().job, static_cast<uint64_t>(std::time(nullptr))};
  chosen = agree(job_.group, phase, problem, chosen);
  LatestGeneration latest =
      find_latest_generation(*job_.store, options.folder, job_.domain.leads, job_.group, phase);
  const int64_t number = std::max(static_cast<int64_t>(chosen.time.sum), latest.newest.number + 1);
  generation_ = {chosen.job.sum, {}, number, job_.domain.count};
  serial_ = 0;
  return latest;
}

void RunLease::write_generation(const Phase& phase) {
  is_written_ = false;
  run_collectively(job_.group, phase, [&] {
    if (lock_) lock_->begin(generation_);
  });
  is_written_ = true;
  begun_job_ = generation_.job;
  commit_.await_same_view(phase);
}

void RunLease::begin_generation(std::vector<native::Attempt> inherited, const Phase& phase) {
  generation_.inherited = std::move(inherited);
  const auto problem = capture_error([&] { write_generation(phase); });
  if (problem && problem->fault() != Fault::kIo) throw Error(*problem);
  is_held_ = true;
  if (!problem) return;
  job_.warn(fmt::format("saves to {} will fail while this lasts: {}", quote(job_.options.folder),
                        problem->what()));
}

void RunLease::require_writable(const Phase& phase) {
  if (!is_written_) write_generation(phase);
  if (!is_folder_checked_) commit_.check_folder({generation_.job, 0}, phase);
  is_folder_checked_ = true;
}

void RunLease::check_in_place(const Phase& phase) {
  const CheckpointerOptions& options = job_.options;
  run_collectively(job_.group, phase, [&] {
    if (lock_) lock_->check_in_place();
    if (!job_.store->status(options.folder)) check_mounted(options.folder, options.mount);
  });
}

SaveAttempt RunLease::new_attempt(SaveAttempt target) {
  target.run = job_.options.folder;
  target.attempt = {generation_.job, serial_++};
  target.node_local = !commit_.agents_commit();
  target.mount = job_.options.mount;
  return target;
}

std::string RunLease::progress() const {
  return fmt::format("{} {} {} {}", generation_.job, is_held_, is_written_, is_folder_checked_);
}

void RunLease::realign(const Phase& phase) {
  if (!same_on_all_ranks(job_.group, phase, progress()))
    is_held_ = is_written_ = is_folder_checked_ = false;
  serial_ = static_cast<uint32_t>(highest_of(job_.group, serial_, phase));
}

void RunLease::end() {
  if (lock_ && begun_job_) commit_.end_generation(*lock_, *begun_job_);
  lock_.reset();
}

}  // namespace shardkeep
