// Copies a rank's snapshots into the memory of other machines, in the background, and keeps the
// replicas that it is sent.
#pragma once

#include <future>

#include "job/context.h"
#include "node/node.h"
#include "node/room.h"

namespace shardkeep {

// No rank begins a snapshot before the one before has been copied everywhere, and each keeps two
// replicas for each sender. So whenever machines are lost, the rest have a step in common.
class Replicator {
 public:
  // Collective. `job` must outlive it.
  explicit Replicator(const JobContext& job);
  // Leaves the replicas to the agent, as a crash would.
  ~Replicator() { disown(); }
  Replicator(const Replicator&) = delete;
  Replicator& operator=(const Replicator&) = delete;

  // All ranks call it after each snapshot, with no `slot` if theirs has failed. `slot` may
  // still be being filled, and must not be reused meanwhile. With no `node`, this rank can keep no
  // replica.
  void start(std::optional<SlotView> slot, std::shared_ptr<Node> node);
  bool is_copying() const;
  // A copy that fails is only a warning, as the save itself is valid.
  void await();
  // Whether all ranks must call `catch_up` before the next snapshot.
  bool is_behind();
  void catch_up(const Phase& phase);

  // Called in place of `start` when this rank drops out of a save that the others may go on with.
  void sit_out();

  // These two give up the replicas, to the caller or for good. No copy may be in progress.
  Slots hand_over();
  void free_all();
  // Leaves the replicas to the agent. It does not wait long for a copy in progress.
  void disown();

 private:
  // The two slots for one sender's replicas.
  struct Shelf {
    int sender = 0;
    std::array<std::shared_ptr<Slot>, 2> slots;  // The first is to be filled next.
    std::vector<std::shared_ptr<FrozenFile>> frozen;
  };
  // A replica that is being received. A frozen file comes only if the last replica lacks it.
  struct Arrival {
    SlotView view;
    std::vector<std::shared_ptr<FrozenFile>> frozen;  // By position; null for all that do not come.
  };
  std::vector<std::string> exchange_offers(const std::optional<SlotView>& slot);
  Arrival make_room(Shelf& shelf, std::string_view offer);
  void remove_unused_frozen(Shelf& shelf) const;
  bool accept(const Arrival& arrival);
  void copy(const std::optional<SlotView>& slot);
  bool try_sever() noexcept;

  Group& group_;
  const CheckpointerOptions& options_;
  int place_;
  Room room_;
  std::vector<int> receivers_;
  std::shared_ptr<Group> links_;  // Null if there is nothing to do.
  std::future<void> work_;
  // Only the background copy uses these while it lasts.
  std::vector<Shelf> shelves_;
  std::shared_ptr<Node> node_;
  std::string trouble_;
  bool is_broken_ = false;
  bool has_warned_ = false;
};

}  // namespace shardkeep
