#include "recovery/run_lease.h"

#include <ctime>

#include "base/text.h"

namespace shardkeep {

void RunLease::align(const std::string& phase) {
  if (!options_.node_local) align_views(*store_, options_.folder, leads_machine_, group_, phase);
}

LatestGeneration RunLease::claim(const std::string& phase) {
  claimed_ = written_ = false;
  align(phase);
  const auto problem = capture_error([&] {
    if (!domain_.leads) return;
    if (lock_) {
      lock_->renew();
    } else {
      lock_.emplace(store_, options_.folder, options_.mount, options_.policy.timeout);
    }
  });
  // The time, so that the number also rises past that of a generation which is gone.
  const Votes proposal{native::Attempt::first().job, static_cast<uint64_t>(std::time(nullptr))};
  const Votes agreed = agree(group_, phase, problem, group_.rank() == 0 ? proposal : Votes());
  LatestGeneration latest =
      find_latest_generation(*store_, options_.folder, domain_.leads, group_, phase);
  const int64_t number = std::max(static_cast<int64_t>(agreed[1]), latest.newest.number + 1);
  generation_ = {agreed[0], {}, number, domain_.count};
  serial_ = 0;
  return latest;
}

void RunLease::write(const std::string& phase) {
  written_ = false;
  run_collectively(group_, phase, [&] {
    if (lock_) lock_->begin(generation_);
  });
  written_ = true;
  begun_job_ = generation_.job;
  align(phase);
}

void RunLease::begin(std::vector<native::Attempt> inherited, const std::string& phase) {
  generation_.inherited = std::move(inherited);
  const auto problem = capture_error([&] { write(phase); });
  if (problem && problem->fault() != Fault::kIo) throw Error(*problem);
  claimed_ = true;
  if (problem && group_.rank() == 0) {
    options_.log(Level::kWarning, fmt::format("saves to {} will fail while this lasts: {}",
                                              quote(options_.folder), problem->what()));
  }
}

void RunLease::require_writable(const std::string& phase) {
  if (!written_) write(phase);
  if (checked_ || options_.node_local) return;
  check_shared_folder(*store_, options_.folder, {generation_.job, 0}, group_, phase);
  checked_ = true;
}

void RunLease::check_in_place(const std::string& phase) {
  run_collectively(group_, phase, [&] {
    if (lock_) lock_->check_in_place();
    if (!store_->status(options_.folder)) check_mounted(options_.folder, options_.mount);
  });
}

std::string RunLease::step_state() const {
  return fmt::format("{} {} {} {}", generation_.job, claimed_, written_, checked_);
}

std::string RunLease::history() const { return fmt::format("{} {}", step_state(), serial_); }

void RunLease::realign(const std::string& phase) {
  if (gather_distinct(group_, step_state(), phase).size() > 1)
    claimed_ = written_ = checked_ = false;
  for (const Collapsed& sent : gather_distinct(group_, std::to_string(serial_), phase)) {
    serial_ = std::max(serial_, static_cast<uint32_t>(std::stoul(sent.bytes)));
  }
}

void RunLease::end() {
  // In a node-local folder it stays, to outrank that of a machine which comes back.
  if (lock_ && begun_job_ && !options_.node_local) lock_->end(*begun_job_);
  lock_.reset();
}

}  // namespace shardkeep
