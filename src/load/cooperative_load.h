// Where storage is across a network, ranks that want the same bytes each read a share of them, and
// pass it on to the others.
#pragma once

#include "load/fill.h"

namespace shardkeep {

class CooperativeLoad {
 public:
  // Collective. The arguments must outlive it.
  CooperativeLoad(const Sources& sources, const State& state, const Match& match, Group& group,
                  const Phase& phase);

  // What this rank is to read of the local regions that it does not read whole.
  Portions portions() const;
  // Collective, once all ranks have read theirs. Fails unless they then have the same bytes.
  void pass_on() const;

 private:
  // A local region that is dense in memory.
  struct Stretch {
    size_t tensor;
    const LocalRegion* local;
    std::byte* data;
    int64_t item;
    int64_t start;  // In the bytes of all stretches of its team, end to end.
  };
  // Ranks that want just the same stretches.
  struct Team {
    std::vector<Stretch> stretches;
    int64_t bytes = 0;
    uint64_t digest = 0;
    std::vector<int> ranks;
    size_t place = 0;

    template <typename Visit>
    void for_each_in_share(size_t member, const Visit& visit) const;
  };

  Group& group_;
  const Phase& phase_;
  Device* device_;
  std::vector<Team> teams_;
};

}  // namespace shardkeep
