// Keeps a job from saving over what it has not restored. Its steps would become the run's newest,
// and retention would then delete the only ones with the trained values.
#pragma once

#include "job/context.h"
#include "load/baseline.h"
#include "plan/index.h"

namespace shardkeep {

class Continuity {
 public:
  // `job` must outlive it.
  explicit Continuity(const JobContext& job)
      : store_(*job.store), group_(job.group), options_(job.options) {}

  // Called when a restore begins. What the job has restored or saved before counts again if it
  // succeeds.
  void begin_restore() { earlier_ = std::exchange(known_, {}); }
  // Called when it has failed, and may have changed part of the state.
  void forget() { known_ = {}; }
  // Called when it has found the run new.
  void start_new() { known_ = {.is_new = true}; }
  // Called when it has loaded `checkpoint`.
  void go_on_from(const Checkpoint& checkpoint, const std::vector<std::string>& keys,
                  const Loaded& loaded);

  // The next save is of the very objects that this process has saved as `step`. If that is still
  // the run's newest, they need no restore.
  void vouch_for(std::optional<int64_t> step) { vouched_ = step; }

  // Collective, for each new layout. Fails if `index` is empty, has a key that the run has and
  // this job has not restored, or has another model in place of the restored one.
  void check(const Index& index, const State& state, const Phase& phase);

 private:
  struct Known {
    bool is_new = false;
    std::optional<Baseline> baseline;  // Of the step that the job goes on from.
    int64_t step = 0;
    std::set<std::string> stored;    // That step's keys.
    std::set<std::string> accepted;  // The keys that the job has saved.
  };

  void find_baseline(const Phase& phase);
  std::set<std::string> loaded_by_any_rank(const Phase& phase);
  void check_unrestored(std::set<std::string> keys) const;
  void check_left_out(const State& state) const;
  void check_same_model(const std::string& key, const Baseline::Key& stored,
                        const Index& index) const;

  Store& store_;
  Group& group_;
  const CheckpointerOptions& options_;
  Known known_;
  Known earlier_;  // Before the restore that is under way.
  std::optional<int64_t> vouched_;
};

}  // namespace shardkeep
