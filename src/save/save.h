// One checkpoint, saved synchronously and with no slot: from the state through bounded buffers.
#pragma once

#include "guide/numbering.h"
#include "save/planner.h"

namespace shardkeep {

// Collective. `io.threads` of 0 shares the machine's cores among its ranks. `guide` is stored.
void save(const std::shared_ptr<Store>& store, const std::string& path, Group& group,
          const StateSource& source, Replace replace, IoOptions io, const std::string& guide = "",
          const std::optional<Coordinates>& coordinates = {}, bool node_local = false);

}  // namespace shardkeep
