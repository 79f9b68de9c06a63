// Which steps a job may save, as far as can be known without asking storage.
#pragma once

#include <set>

#include "comm/group.h"
#include "store/store.h"

namespace shardkeep {

// Calls that take a group are collective.
class StepCache {
 public:
  // Steps usually rise, and then nothing else need be asked.
  bool is_ahead(int64_t step) const { return highest_ && step > *highest_; }
  void note(int64_t step) { highest_ = std::max(highest_.value_or(step), step); }
  void forget() { highest_.reset(); }
  int64_t highest() const { return highest_.value_or(-1); }

  // Learns what storage has.
  void read(Store& store, const std::string& run, Group& group, const std::string& phase);
  // After `read`, with no save in flight: fails unless `step` may be saved.
  void check(const std::string& run, int64_t step, Replace replace) const;
  // Moves a superseded step out of the way of the one that is to take its number.
  void make_way(Store& store, const std::string& run, int64_t step, bool leads_disk, Group& group,
                const std::string& phase);

 private:
  std::optional<int64_t> highest_;  // No step above this is in the run. Unset until known.
  std::set<int64_t> committed_;
  std::set<int64_t> superseded_;
};

}  // namespace shardkeep
