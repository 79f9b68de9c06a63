// Where a rank's slots come from, and so who persists them: shared memory and the node's agent, or
// failing that, the process's own memory and a thread of its own.
#pragma once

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

  // Faulted in. Fails if shared memory cannot provide it.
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
  bool has_joined() const { return link_ != nullptr; }
  // For when it has no slot left.
  void leave();
  // After `leave`: where the next slots come from.
  void set_sharing(bool shared) { shared_ = shared; }

  // Has the slots' requests seen to now.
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
  std::unique_ptr<AgentLink> link_;
  mutable std::mutex mutex_;  // For `own_`, and for `link_` where it is read on other threads.
  Slots own_;                 // Those in the process's memory.
  std::optional<Persister> persister_;
};

}  // namespace shardkeep
