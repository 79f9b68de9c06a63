// Looks in storage for rescues that other nodes have begun, and joins them. The looks are on a
// thread that nothing waits for, since storage may hang.
#pragma once

#include "node/slot.h"

namespace shardkeep {

class RescueWatch : public std::enable_shared_from_this<RescueWatch> {
 public:
  RescueWatch(std::shared_ptr<Store> store, const std::string& run);

  // Starts a look, unless the last is recent or not over.
  void look(std::vector<SlotView> views);

 private:
  std::shared_ptr<Store> store_;
  Seconds between_looks_;
  std::atomic<bool> busy_ = false;
  Clock::time_point began_;
};

}  // namespace shardkeep
