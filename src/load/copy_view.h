// A checkpoint with copies that differ, as one rank of a load sees it.
#pragma once

#include <map>
#include <set>

#include "load/match.h"

namespace shardkeep {

// A rank gets its own copy of a tensor if every holder asks for just the regions that it saved, and
// no other rank asks for any. Otherwise all ranks get the same copy. Of a tie that pipeline stages
// have stored apart, a job with stages gets each name's own.
class CopyView {
 public:
  // Until `choose`, the rank sees its own copy wherever it has one. `opened` must outlive this.
  CopyView(const Checkpoint& opened, Group& group, bool has_stages);

  const Checkpoint& checkpoint() const { return view_ ? *view_ : opened_; }
  // The same on all ranks.
  bool has_copies() const { return !numbers_.empty(); }

  // Collective. `match` is that of `state` with `named`, which is made from `checkpoint()`. Fails
  // if ranks are to share a copy, none is chosen, and the copies differ by more than rounding.
  // Returns whether `checkpoint()` has changed, so that the state must be matched again.
  bool choose(const Checkpoint& named, const State& state, const Match& match, const IoOptions& io,
              const Phase& phase);

  // The names, as they were saved and as they were asked for, that the ranks load from copies.
  const std::vector<std::string>& loaded_names() const { return loaded_names_; }

 private:
  struct Demand;
  std::vector<Demand> demands_of(const Checkpoint& named, const State& state, const Match& match);
  void build_view();

  const Checkpoint& opened_;
  Group& group_;
  std::optional<Checkpoint> view_;
  std::map<const Copies*, size_t> numbers_;  // In the order of the catalog.
  std::vector<bool> sees_own_;               // By number.
  std::set<const Copies*> by_stage_;
  std::vector<std::string> loaded_names_;
};

}  // namespace shardkeep
