// Which job a run belongs to. Each restore starts a new generation, and from then on only that
// job's attempts, and those that it names, can be committed or restored from memory.
#pragma once

#include "base/clock.h"
#include "native/names.h"
#include "store/store.h"

namespace shardkeep {

struct Generation {
  uint64_t job = 0;
  std::vector<native::Attempt> inherited;  // Of earlier jobs, and still in memory.
  int64_t number = 0;  // Rises, and so tells the newest where node-local folders disagree.
  int folders = 1;     // How many node-local folders the job has.

  bool admits(const native::Attempt& attempt) const;
  friend bool operator==(const Generation&, const Generation&) = default;
};

// Nothing if the run has been deleted, or its last job closed it. Then no attempt is admitted.
std::optional<Generation> read_generation(Store& store, const std::string& run);

// For when a run is not found as it was left. Fails with Fault::kIo if the file system that it was
// on, which was mounted at `mount`, is no longer there. The run may then still be complete.
void check_mounted(const std::string& run, const std::string& mount);

// Fails unless the run admits `attempt`: as `check_mounted` does, or else with Fault::kDisplaced.
void check_admitted(Store& store, const std::string& run, const std::string& mount,
                    const native::Attempt& attempt);

// A live job's lock on a run. One rank holds it in each of the job's folders.
class RunLock {
 public:
  // Fails if another live job has the run. Writes nothing.
  RunLock(std::shared_ptr<Store> store, std::string run, std::string mount, Seconds timeout);

  // Takes the lock anew, and fails if another job has taken the run meanwhile.
  void renew();
  // Fails if the run that it has found, or begun, is no longer at its path.
  void check_in_place() const;
  // Writes the generation's file, durably, and stops other jobs' commits. It may be called again.
  void begin(const Generation& generation);
  // For a job that leaves nothing in memory: leaves nothing but its steps and its log in the
  // folder.
  void end(uint64_t job);

 private:
  [[noreturn]] void fail_taken() const;

  std::shared_ptr<Store> store_;
  std::string run_;
  std::string mount_;
  std::string path_;
  Seconds grace_;
  std::unique_ptr<Lock> lock_;  // Null while there is no file to lock.
  bool made_folder_ = false;
  bool has_begun_ = false;
};

// How long a job that is dying may take to let go of what it holds.
inline Seconds grace_within(Seconds timeout) { return std::min(timeout / 2, Seconds(3)); }

}  // namespace shardkeep
