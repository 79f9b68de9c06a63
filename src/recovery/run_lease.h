// A job's lease on its run: the lock against other jobs, and the generation that its saves are of.
#pragma once

#include "commit/strategy.h"

namespace shardkeep {

// Calls that take a phase are collective.
class RunLease {
 public:
  // The arguments must outlive it.
  RunLease(const JobContext& job, CommitStrategy& commit) : job_(job), commit_(commit) {}

  // Locks the run, and fails if another live job has it. Ends this job's own generation, if it has
  // one, and returns the one that the run is in.
  LatestGeneration claim(const Phase& phase);
  // After `claim`, and again if fewer attempts are to be inherited. Storage that cannot be written
  // is only a warning, so that a run can be restored from a full or read-only disk.
  void begin_generation(std::vector<native::Attempt> inherited, const Phase& phase);
  // Whether both have been done.
  bool is_held() const { return is_held_; }
  const Generation& generation() const { return generation_; }
  // Whether this job has begun the generation, or made the attempt, with that id.
  bool is_own(uint64_t job) const { return job == begun_job_; }

  // Fails unless the generation is written, and the ranks have the right folders. Once that is so,
  // it costs nothing.
  void require_writable(const Phase& phase);
  // Fails if the run has gone from its path. Files that were missed meanwhile then prove nothing.
  void check_in_place(const Phase& phase);

  // A new attempt of this generation, with the step and the settings of `target`.
  SaveAttempt new_attempt(SaveAttempt target);

  // The same on all ranks, unless a call was interrupted on some.
  std::string fingerprint() const { return fmt::format("{} {}", progress(), serial_); }
  // Makes the fingerprints equal again, if need be by giving the lease up.
  void realign(const Phase& phase);

  // For a clean close: ends the generation, and unlocks the run.
  void end();
  // Only unlocks the run, as the job's death would. Its snapshots can then still be rescued.
  void drop() { lock_.reset(); }

 private:
  void write_generation(const Phase& phase);
  std::string progress() const;

  const JobContext& job_;
  CommitStrategy& commit_;
  std::optional<RunLock> lock_;  // On the rank that leads in a folder.
  Generation generation_;
  std::optional<uint64_t> begun_job_;
  uint32_t serial_ = 0;
  bool is_held_ = false;
  bool is_written_ = false;
  bool is_folder_checked_ = false;
};

}  // namespace shardkeep
