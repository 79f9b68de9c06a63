// Where a rank's slots come from, and so who persists them: shared memory and the node's agent, or
// failing that, the process's own memory and a thread of its own.
#pragma once

#include "base/mutex.h"
#include "job/context.h"
#include "node/link.h"
#include "node/persister.h"
#include "node/room.h"
#include "staging/persist_future.h"

namespace shardkeep {

class SlotSource {
 public:
  // `options` must outlive it.
  SlotSource(std::shared_ptr<Store> store, const CheckpointerOptions& options,
             Neighbours neighbours);

  // Takes over this rank's share of what a dead job has left on the node, apart from `own`.
  Slots adopt(const Slots& own);
  // The slots of the node's other ranks.
  Slots others(const Slots& own) const;

  // Their memory is faulted in. They fail if shared memory cannot provide it. The process's own
  // memory is on a disk if the job has too little.
  std::shared_ptr<Slot> allocate(int64_t size);
  std::shared_ptr<FrozenFile> allocate_frozen(int64_t size);
  // A page fault costs ten times the copy of that page. Pages that are not `fresh` map faster.
  void fault_in(const Memory& memory, bool fresh) const;
  // Whether `size` could be had by every rank of the node, with as much to spare for training.
  bool has_plenty(int64_t size) const { return share() >= 2 * size; }
  // The bytes that this rank could have if every rank of the node took as many.
  int64_t share() const;
  Room& room() { return room_; }
  // Where it has put memory on a disk, if it has.
  std::string disk_in_use() const;
  void release(const std::shared_ptr<Slot>& slot);
  void release(const FrozenFile& frozen);

  const std::shared_ptr<Node>& node() const { return node_; }
  bool is_shared() const { return shared_; }
  // Whether the node's folder has been removed from under it.
  bool is_cut_off() const { return node_ && node_->is_removed(); }
  // Whether it is connected to the node's agent.
  bool has_joined() const;
  // Disconnects from the agent, or ends its own persister. All slots must have been released.
  void leave();
  // After `leave`, chooses whether the next slots are in shared memory.
  void set_sharing(bool shared) { shared_ = shared; }

  // Wakes the agent, or its own persister, to look at the slots.
  void poke() const;
  WaitOptions wait_options() const;

 private:
  void join();
  void prepare_to_share(int64_t size);
  Memory own_memory(int64_t size);

  std::shared_ptr<Store> store_;
  const CheckpointerOptions& options_;
  Neighbours neighbours_;
  std::string path_;
  bool shared_;
  Room room_;
  const std::shared_ptr<FrozenFiles> own_frozen_ = std::make_shared<FrozenFiles>();
  std::shared_ptr<Node> node_;
  mutable Mutex mutex_;
  std::unique_ptr<AgentLink> link_ SK_GUARDED_BY(mutex_);
  Slots own_ SK_GUARDED_BY(mutex_);  // Those in the process's own memory.
  std::string disk_ SK_GUARDED_BY(mutex_);
  std::optional<Persister> persister_;
};

}  // namespace shardkeep
