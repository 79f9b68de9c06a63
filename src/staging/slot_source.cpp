#include "staging/slot_source.h"

#include "base/text.h"
#include "run/events.h"
#include "store/machine.h"
#include "store/retrying.h"
#include "store/url.h"

namespace shardkeep {
namespace {

// A folder that this user cannot have holds none of its slots. The first save says what is wrong.
std::unique_ptr<SharedFolder> open_if_usable(const std::string& path) {
  try {
    return SharedFolder::open(path);
  } catch (const TransientError&) {
    throw;
  } catch (const Error&) {
    return nullptr;
  }
}

}  // namespace

SlotSource::SlotSource(std::shared_ptr<Store> store, const CheckpointerOptions& options,
                       Neighbours neighbours)
    : store_(std::move(store)),
      options_(options),
      neighbours_(neighbours),
      path_(Node::path_for(options.shared_memory, options.folder)),
      shared_(static_cast<bool>(options.start_agent)),
      room_(options.shared_memory, neighbours.count) {}

bool SlotSource::has_joined() const {
  const MutexLock lock(mutex_);
  return link_ != nullptr;
}

void SlotSource::join() {
  if (!node_) node_ = std::make_shared<Node>(SharedFolder::join(path_));
  if (has_joined()) return;
  auto link = std::make_unique<AgentLink>(
      node_, [this] { options_.start_agent(options_.folder, options_.shared_memory); }, Seconds(30),
      std::clamp(options_.policy.timeout / 2, Seconds(2), Seconds(15)),
      [this](int process) {
        record_event_briefly(
            store_, options_.folder,
            {EventKind::kAgent,
             {},
             fmt::format("the agent (process {}) has stopped answering, and is replaced",
                         process)});
      });
  const MutexLock lock(mutex_);
  link_ = std::move(link);
}

Slots SlotSource::adopt(const Slots& own) {
  Slots adopted;
  retry_transient(options_.policy.timeout, [&] {
    if (!shared_ || !open_if_usable(path_)) return;
    join();
    adopted = node_->adopt(neighbours_.place, neighbours_.count, own,
                           grace_within(options_.policy.timeout));
  });
  return adopted;
}

Slots SlotSource::others(const Slots& own) const {
  Slots slots;
  retry_transient(options_.policy.timeout, [&] {
    // Through a Node of its own, so that nothing stays mapped for longer than the caller needs it.
    if (auto folder = open_if_usable(path_)) slots = Node(std::move(folder)).slots();
  });
  std::erase_if(slots,
                [&](const std::shared_ptr<Slot>& slot) { return is_among(*slot->file(), own); });
  return slots;
}

void SlotSource::prepare_to_share(int64_t size) {
  if (!posix_store()->status(options_.shared_memory))
    fail(Fault::kIo, "{} does not exist", quote(options_.shared_memory));
  room_.check_shared(size);
  join();
}

// The machine's other ranks may be allocating too, so this one takes no more than its share.
Memory SlotSource::own_memory(int64_t size) {
  if (size <= room_.memory() / neighbours_.count) {
    Memory memory = Memory::allocate(size);
    memory.prefer_node(room_.numa_node());
    fault_in(memory, true);
    return memory;
  }
  std::string causes;
  for (const std::string& folder : {options_.folder, temporary_folder(), std::string("/var/tmp")}) {
    if (is_url(folder)) continue;
    Memory memory;
    const auto problem = capture_error([&] { memory = Memory::on_disk(folder, size); });
    if (problem) {
      causes += fmt::format("; {}", problem->what());
      continue;
    }
    const MutexLock lock(mutex_);
    disk_ = folder;
    return memory;
  }
  fail(Fault::kIo, "a snapshot of {} fits neither into the job's memory nor on a disk{}",
       format_bytes(size), causes);
}

std::string SlotSource::disk_in_use() const {
  const MutexLock lock(mutex_);
  return disk_;
}

std::shared_ptr<Slot> SlotSource::allocate(int64_t size) {
  if (shared_) {
    prepare_to_share(size);
    const auto slot = node_->create(neighbours_.place, size, room_.backing());
    fault_in(slot->memory(), true);
    return slot;
  }
  const auto slot = std::make_shared<Slot>(own_memory(size), own_frozen_);
  const auto list = [this] {
    const MutexLock lock(mutex_);
    return own_;
  };
  if (!persister_) persister_.emplace(store_, list);
  const MutexLock lock(mutex_);
  own_.push_back(slot);
  return slot;
}

std::shared_ptr<FrozenFile> SlotSource::allocate_frozen(int64_t size) {
  if (!shared_) return own_frozen_->add(own_memory(size));
  prepare_to_share(size);
  const auto frozen = node_->frozen().create(size, room_.backing());
  fault_in(frozen->memory(), true);
  return frozen;
}

void SlotSource::fault_in(const Memory& memory, bool fresh) const {
  constexpr int64_t kTaskBytes = 4 * kMiB;
  // The first block has the status, which others may be using.
  run_tasks({}, ceil_div(memory.size() - kBlockSize, kTaskBytes), options_.io.threads,
            [&](int64_t index, int) {
              const int64_t offset = kBlockSize + (index * kTaskBytes);
              const int64_t size = std::min(kTaskBytes, memory.size() - offset);
              fresh ? memory.prefault(offset, size) : memory.prefault_for_reading(offset, size);
            });
}

int64_t SlotSource::share() const {
  return std::min(room_.memory(), shared_ ? room_.shared_memory() : INT64_MAX) / neighbours_.count;
}

void SlotSource::release(const FrozenFile& frozen) {
  (frozen.file() != nullptr ? node_->frozen() : *own_frozen_).remove(frozen);
  poke();
}

void SlotSource::release(const std::shared_ptr<Slot>& slot) {
  if (slot->file() != nullptr) {
    node_->remove(*slot);
    poke();  // The memory is not free until the agent has unmapped it too.
  } else {
    const MutexLock lock(mutex_);
    std::erase(own_, slot);
  }
}

void SlotSource::leave() {
  std::unique_ptr<AgentLink> link;
  {
    const MutexLock lock(mutex_);
    link = std::move(link_);
  }
  link = nullptr;  // First, or it would start another agent.
  if (node_) ignore_errors([&] { node_->dissolve(); });
  node_ = nullptr;
  persister_.reset();
  const MutexLock lock(mutex_);
  own_.clear();
}

void SlotSource::poke() const {
  if (persister_) persister_->poke();
  const MutexLock lock(mutex_);
  if (link_) link_->poke();
}

WaitOptions SlotSource::wait_options() const {
  return {options_.policy.timeout, options_.io.poll, [this] {
            const MutexLock lock(mutex_);
            return link_ ? link_->trouble() : "";
          }};
}

}  // namespace shardkeep
