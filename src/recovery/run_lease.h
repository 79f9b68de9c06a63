// A job's hold on its run: the claim against other jobs, and the generation that its saves are of.
#pragma once

#include "job/options.h"
#include "job/storage_domain.h"

namespace shardkeep {

// All calls that take a phase are collective.
class RunLease {
 public:
  // The arguments must outlive it.
  RunLease(const std::shared_ptr<Store>& store, Group& group, const CheckpointerOptions& options,
           StorageDomain domain, bool leads_machine)
      : store_(store),
        group_(group),
        options_(options),
        domain_(domain),
        leads_machine_(leads_machine) {}

  // Fails if another live job has the run. Otherwise ends this job's own generation, if it has one,
  // and returns the one that the run is in.
  LatestGeneration claim(const std::string& phase);
  const Generation& generation() const { return generation_; }
  bool is_claimed() const { return claimed_; }
  // Whether `generation` was begun by this job.
  bool is_own(const Generation& generation) const { return generation.job == begun_job_; }

  // After `claim`, and again if fewer attempts are to be inherited. Storage that cannot be written
  // is only a warning, so that a run can be restored from a full or read-only disk.
  void begin(std::vector<native::Attempt> inherited, const std::string& phase);
  // Fails unless the generation has begun, and all ranks have the same folder. Costs nothing if so.
  void require_writable(const std::string& phase);

  // Fails if the run has gone from its path. Files that were missed meanwhile then prove nothing.
  void check_in_place(const std::string& phase);

  native::Attempt next_attempt() { return {generation_.job, serial_++}; }
  // The same on all ranks, unless a call was interrupted on some.
  std::string history() const;
  // Makes it so again, if need be by giving up the claim.
  void realign(const std::string& phase);

  // For a clean close.
  void end();
  // As dying would.
  void drop() { lock_.reset(); }

 private:
  void write(const std::string& phase);
  void align(const std::string& phase);
  std::string step_state() const;

  const std::shared_ptr<Store>& store_;
  Group& group_;
  const CheckpointerOptions& options_;
  StorageDomain domain_;
  bool leads_machine_;
  std::optional<RunLock> lock_;  // On the rank that leads a disk.
  Generation generation_;
  std::optional<uint64_t> begun_job_;
  uint32_t serial_ = 0;
  bool claimed_ = false;  // And what was in memory has been seen to.
  bool written_ = false;
  bool checked_ = false;
};

}  // namespace shardkeep
