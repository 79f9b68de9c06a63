// Where a rank's slots come from, and so who persists them: shared memory and the node's agent, or
// failing that, the process's own memory and a thread of its own.
#pragma once

#include "base/mutex.h"
#include "job/context.h"
#include "node/link.h"
#include "node/persister.h"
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

  // The slot is faulted in. Fails if shared memory cannot provide it.
  std::shared_ptr<Slot> allocate(int64_t size);
  // A page fault costs ten times the copy of that page. Pages that are not `fresh` map faster.
  void fault_in(const Slot& slot, bool fresh) const;
  // Whether `size` could be had by every rank of the node, with as much to spare for training.
  bool has_plenty(int64_t size) const { return room() >= 2 * size; }
  // The bytes that this rank could have if every rank of the node took as many.
  int64_t room() const;
  void release(const std::shared_ptr<Slot>& slot);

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

  std::shared_ptr<Store> store_;
  const CheckpointerOptions& options_;
  Neighbours neighbours_;
  std::string path_;
  bool shared_;
  std::shared_ptr<Node> node_;
  mutable Mutex mutex_;
  std::unique_ptr<AgentLink> link_ SK_GUARDED_BY(mutex_);
  Slots own_ SK_GUARDED_BY(mutex_);  // Those in the process's own memory.
  std::optional<Persister> persister_;
};

}  // namespace shardkeep
