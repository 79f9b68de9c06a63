// Jobs that save and restore one run, and the machines that they run on.
#pragma once

#include <future>
#include <list>

#include "fault_store.h"
#include "support.h"

namespace shardkeep::testing {

constexpr const char* kRun = "/jobs/run";

std::string folder_of(int64_t step);

// Shared memory of its own, and agents that are threads of this process.
class Machine {
 public:
  explicit Machine(std::shared_ptr<Store> store) : store_(std::move(store)) {}
  ~Machine() { stop_agents(); }
  Machine(const Machine&) = delete;
  Machine& operator=(const Machine&) = delete;

  std::string shared_memory() const { return folder_ / ""; }
  void start_agent();
  // As SIGTERM would, and waits for them. Returns whether all have persisted what they had.
  bool stop_agents();
  // Also waits for the threads of saves that were given up. Only the caller may share the store.
  void come_to_rest();

  Slots slots() const;
  bool is_empty() const;
  // The slot that a rank has saved `step` to, or its replica.
  SlotView slot_of(int rank, int64_t step) const;
  // Takes the slots as they would be if every process of `other` were killed now.
  void copy_memory_of(const Machine& other) const;

 private:
  struct Agent {
    std::atomic<bool> stop = false;
    std::future<bool> result;
  };
  std::shared_ptr<Store> store_;
  TemporaryFolder folder_{"/dev/shm"};
  std::mutex mutex_;
  std::list<Agent> agents_;
};

struct Settings {
  Machine* machine = nullptr;  // Without one, the slots are the process's own.
  Retention retention;
  double timeout = 60;
  std::optional<int> slots;
  bool node_local = false;
  int replicas = 0;
};

// One rank of a job whose tensors hold one number throughout. Destroying it is its death.
class Trainer {
 public:
  Trainer(const std::shared_ptr<Store>& store, const std::shared_ptr<Group>& group,
          const Settings& settings);

  Saved save(int64_t step, int32_t value, const SaveOptions& options = {});
  // The number in the restored step; 0 on a new run.
  int32_t restore(std::optional<int64_t> step = std::nullopt);
  Checkpointer* operator->() { return &checkpointer_; }

  std::string source;    // Of the last restore.
  std::string warnings;  // A line each.

 private:
  OwnedState state_;
  std::vector<int32_t>& shard_;
  std::vector<int32_t>& replica_;
  Checkpointer checkpointer_;
};

constexpr bool kToMemory = false;

void flip_bit(const SlotView& view);
// As if its rank had died in the middle of that copy.
void tear(const SlotView& view);

using Steps = std::map<int64_t, int32_t>;

// The number in each step that counts. All committed steps must be whole and unmixed.
Steps committed(const std::shared_ptr<Store>& store);

// What a new job of `ranks` restores. It then closes.
int32_t restored(const std::shared_ptr<Store>& store, int ranks, const Settings& settings = {});

// Collective: runs `work` on rank 0, while the others do nothing.
void on_first_rank(Group& group, const std::function<void()>& work);

// Whether `condition` comes true within a minute.
inline bool eventually(const std::function<bool()>& condition) {
  return retry_for(Seconds(60), condition);
}

// Holds up the operations that it is put in front of, until it is opened.
class Gate {
 public:
  void pass() {
    ++arrivals_;
    opened_.wait();
  }
  bool was_reached() const { return arrivals_ > 0; }
  void open() { promise_.set_value(); }

 private:
  std::promise<void> promise_;
  std::shared_future<void> opened_ = promise_.get_future().share();
  std::atomic<int> arrivals_ = 0;
};

}  // namespace shardkeep::testing
