// A rank's slots, and the choice of the one to fill next.
#pragma once

#include "engine/background.h"
#include "staging/frozen_pool.h"

namespace shardkeep {

// The memory that one snapshot takes.
struct Needs {
  int64_t slot = 0;
  std::vector<native::DataRecord> frozen;  // The files that are held apart.

  static Needs of(const SlotHeader& header);
  int64_t frozen_bytes() const;
};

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
  // From now on, memory is near that device, and pinned for it.
  void use_device(Device& device);
  // Returns an empty slot. Before that it calls `take_frozen`, which takes what it needs of
  // `frozen()`, and is called again if there was no room for that. `waited` grows by the time spent
  // waiting for storage.
  std::shared_ptr<Slot> take(const Needs& needs, double& waited,
                             const std::function<void()>& take_frozen);
  FrozenPool& frozen() { return frozen_; }

  // The size of one of its slots that suits the job's layout, if it has one.
  std::optional<int64_t> fitting_size() const;
  // The bytes that this rank may preallocate. Training has yet to take its own.
  int64_t room_to_preallocate();
  // Makes its slots ready for use, and allocates what the first saves would, if that fits into
  // `room`. Until `end_preallocation`, no other call may be made but `wait_options`.
  void preallocate(Background& background, int64_t room, std::function<Needs()> needs);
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
  void make_ready(Place& place) const;
  static bool is_in_use(const Place& place);
  bool is_kept(const Place& place) const;
  bool is_free(const Place& place) const;
  size_t busy_count() const;
  size_t most_slots() const;
  bool may_grow() const;
  void release_if(const std::function<bool(const Place&)>& unwanted);
  Place* reuse(int64_t& size);
  std::shared_ptr<Slot> take_slot(const Needs& needs, double& waited);
  void grow(int64_t size, const Needs& needs);
  void make_do(const Needs& needs, const Error& cause);
  void warn_of_shortage(const Needs& needs);

  const CheckpointerOptions& options_;
  int local_ranks_;
  SlotSource source_;
  FrozenPool frozen_{source_};
  Device::Pinner pin_;
  std::vector<Place> places_;
  std::optional<native::Attempt> kept_;
  size_t limit_ = SIZE_MAX;    // Shared memory has refused more.
  int64_t refused_ = 0;        // The size of the snapshot that shared memory last had no room for.
  std::string shortage_;       // Why there are fewer slots, or none that are shared.
  bool lacks_memory_ = false;  // The cause is the job's memory, and not the tmpfs.
  std::set<std::string> warnings_;  // Their outcomes, as far as they have been given.
  bool crowded_ = false;            // Slots of another layout may still be taking room on the node.
  std::future<void> preallocation_;
  std::atomic<bool> gives_up_ = false;
};

}  // namespace shardkeep
