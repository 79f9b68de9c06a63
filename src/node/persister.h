// Persists the slots that ask for it, one attempt after the other. All its state is in the slots,
// so a persister that takes over from a killed one loses nothing.
#pragma once

#include <thread>

#include "node/slot.h"

namespace shardkeep {

// The next attempt is not begun before this one is decided. So no node can see a step vanish,
// through retention, before it has seen it committed.
class Persister {
 public:
  // `list` gives the slots, and is called on the persister's thread. `lock` is kept until the last
  // write or removal has ended, so that no other persister of these slots begins beside that.
  Persister(std::shared_ptr<Store> store, std::function<Slots()> list,
            std::shared_ptr<const SharedFile> lock = nullptr);
  // Does not wait for storage. An attempt that has been begun goes on while the process lives.
  ~Persister();
  Persister(const Persister&) = delete;
  Persister& operator=(const Persister&) = delete;

  // Has it look at the slots now.
  void poke() const;

 private:
  void run();

  std::shared_ptr<Store> store_;
  std::function<Slots()> list_;
  std::shared_ptr<const SharedFile> lock_;
  std::shared_ptr<std::atomic<uint32_t>> pokes_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace shardkeep
