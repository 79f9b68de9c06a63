// A public State as the core wants it, for the length of one call.
#pragma once

#include "api/bridge.h"
#include "load/load.h"
#include "save/planner.h"

namespace shardkeep::v1 {

// The state is checked only once the core asks for it, so that a mistake fails all ranks.
class Described {
 public:
  Described(const State& state, int rank) : given_(*state.impl_), rank_(rank) {}

  // Both refer to this object.
  StateSource source();
  Receiver receiver();

 private:
  const core::State& build(bool saving);

  const State::Impl& given_;
  int rank_;
  std::optional<core::State> built_;
};

}  // namespace shardkeep::v1
