// A rank's slots, and the choice of the one to fill next.
#pragma once

#include "engine/background.h"
#include "staging/slot_source.h"

namespace shardkeep {

// Never gives out a slot that is being persisted, or, unless there is to be only one, a slot of the
// attempt that it has been told to keep.
class SlotPool {
 public:
  // `options` must outlive it.
  SlotPool(std::shared_ptr<Store> store, const CheckpointerOptions& options, Neighbours neighbours)
      : options_(options),
        local_ranks_(neighbours.count),
        source_(std::move(store), options, neighbours) {}

  // Null unless it has slots in shared memory.
  const std::shared_ptr<Node>& node() const { return source_.node(); }
  Slots own() const;
  // With those of the node's other ranks, as they are now.
  Slots visible() const;
  // Takes over this rank's share of what a dead job has left on the node, and returns it.
  Slots adopt();
  // Takes this job's own replicas, so that a restore treats them like a dead job's.
  void take_in(const Slots& replicas);

  void keep(const std::optional<native::Attempt>& attempt) { kept_ = attempt; }
  // Empties the slots that are neither kept nor pending, so that nothing is rescued from them. With
  // `release`, frees them too.
  void forget_others(bool release);

  // Whether `take` would return without waiting for storage.
  bool has_room();
  void await_room();
  // Waits until no slot is pending, apart from those that a write is stuck on.
  void await_idle();
  // An empty slot of at least `size` bytes. `waited` grows by the time spent waiting for storage.
  // With `pin`, it is being pinned for a device.
  std::shared_ptr<Slot> take(int64_t size, double& waited, const Device::Pinner& pin);

  // The size of one of its slots that suits the job's layout, if it has one.
  std::optional<int64_t> fitting_size() const;
  int64_t room() const { return source_.room(); }
  // Makes its slots ready for use, and adds those of `size()` that the first saves would, if they
  // fit into `room`. Until `end_preallocation`, no other call may be made but `wait_options`.
  void preallocate(Background& background, int64_t room, std::function<int64_t()> size,
                   Device::Pinner pin);
  // Waits for the preallocation, or with `give_up` only for the slot that is under way.
  void end_preallocation(bool give_up, const IoOptions& io);
  void await_pinning() const;

  // The future of a slot that has been queued to be persisted.
  std::shared_ptr<PersistFuture> track(const SlotView& slot, Clock::time_point asked);
  // Wakes the persister, from any thread, when such a slot has become complete or torn.
  void poke() const { source_.poke(); }
  // Lifts the cap on the rate for those that are being persisted.
  void hurry() const;
  WaitOptions wait_options() const { return source_.wait_options(); }

  // Frees all slots.
  void free_all();
  // Leaves the slots to the agent, as a crash would. They can still be waited for until `leave`.
  void disown();
  void leave();

 private:
  struct Place {
    std::shared_ptr<Slot> slot;
    std::shared_ptr<PersistFuture> future;
    bool mapped = true;   // Its pages are in this process's page tables.
    bool misfit = false;  // It is a replica or of another layout, and goes as soon as it is free.
    Device::Pinning pin;
  };
  void make_ready(Place& place, const Device::Pinner& pin) const;
  static bool is_in_use(const Place& place);
  bool is_kept(const Place& place) const;
  bool is_free(const Place& place) const;
  size_t busy_count() const;
  size_t most_slots() const;
  bool may_grow() const;
  void release_if(const std::function<bool(const Place&)>& unwanted);
  Place* reuse(int64_t& size);
  void grow(int64_t size);
  void stop_sharing(int64_t size, const Error& cause);

  const CheckpointerOptions& options_;
  int local_ranks_;
  SlotSource source_;
  std::vector<Place> places_;
  std::optional<native::Attempt> kept_;
  size_t limit_ = SIZE_MAX;  // Shared memory has refused more.
  int64_t refused_ = 0;      // The size of the slot that shared memory last had no room for.
  bool crowded_ = false;     // Slots of another layout may still be taking room on the node.
  std::future<void> preallocation_;
  std::atomic<bool> gives_up_ = false;
};

}  // namespace shardkeep
