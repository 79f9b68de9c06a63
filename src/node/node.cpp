#include "node/node.h"

#include "base/text.h"
#include "kernels/checksum.h"
#include "store/machine.h"
#include "store/retrying.h"

namespace shardkeep {
namespace {

constexpr std::string_view kSlotPrefix = "slot-";
constexpr const char* kAgentLock = "agent";
constexpr const char* kAgentSocket = "socket";

std::string user_prefix() { return fmt::format("shardkeep-{}-", user_id()); }

bool is_slot(const std::string& name) {
  return name.starts_with(kSlotPrefix) && !name.ends_with(SharedFolder::kUnfinished);
}

// The place in a name of the form "slot-<place>-<random>".
int64_t place_in(std::string_view name) {
  name.remove_prefix(kSlotPrefix.size());
  return parse_digits(name.substr(0, name.find('-'))).value_or(0);
}

}  // namespace

std::string Node::path_for(const std::string& shared_memory, const std::string& run) {
  const uint64_t key = mix(checksum(run), Slot::kLayoutVersion);
  return join_path(shared_memory, fmt::format("{}{:016x}", user_prefix(), key));
}

std::vector<std::string> Node::all_paths(const std::string& shared_memory) {
  std::vector<std::string> paths;
  for (const std::string& name : posix_store()->list(shared_memory)) {
    if (name.starts_with(user_prefix())) paths.push_back(join_path(shared_memory, name));
  }
  std::ranges::sort(paths);
  return paths;
}

bool Node::dissolve() const { return folder_->dissolve(is_slot); }

std::shared_ptr<Slot> Node::create(int place, int64_t size, const Backing& backing) const {
  const std::string name =
      fmt::format("{}{}-{:012x}", kSlotPrefix, place, native::Attempt::first().job);
  auto file = folder_->create(name, size, backing);
  try {
    return std::make_shared<Slot>(std::move(file), frozen_);
  } catch (const Error&) {
    folder_->remove(name);
    throw;
  }
}

// Null if it has gone. A file that cannot be a slot holds nothing of value.
std::shared_ptr<Slot> Node::open_slot(const std::string& name) const {
  auto file = folder_->open_file(name);
  try {
    return file ? std::make_shared<Slot>(std::move(file), frozen_) : nullptr;
  } catch (const Error& error) {
    if (error.fault() != Fault::kDamaged) throw;
    folder_->remove(name);
    return nullptr;
  }
}

Slots Node::adopt(int place, int places, const Slots& own, Seconds timeout) const {
  Slots adopted;
  const auto take = [&](const SharedFile& file) {
    if (retry_for(timeout, [&] { return file.try_own(); })) return;
    const std::string slot = quote(join_path(path(), file.name()));
    if (file.if_unowned())
      throw TransientError("the agent or the program is still inspecting the slot " + slot);
    fail(Fault::kInvalid,
         "the run is in use by another live job: a process on this machine still has the slot "
         "{}. End that job, or use another folder",
         slot);
  };
  for (const std::string& name : folder_->list()) {
    if (!name.starts_with(kSlotPrefix) || place_in(name) % places != place) continue;
    const auto slot = open_slot(name);
    if (!slot || is_among(*slot->file(), own)) continue;
    take(*slot->file());
    if (!is_slot(name)) folder_->remove(name);
    if (slot->file()->is_removed()) continue;
    slot->orphan();
    for (const std::shared_ptr<FrozenFile>& frozen : slot->frozen_files()) take(*frozen->file());
    for (const SlotView& view : look_at({slot}, Replicas::kYes)) {
      if (view.is_complete()) passes([&] { view.files(); });
    }
    adopted.push_back(slot);
  }
  return adopted;
}

void Node::remove(const Slot& slot) const {
  folder_->remove(slot.file()->name());
  slot.file()->disown();
}

int64_t Node::remove_orphans(const Slots& slots) {
  const std::vector<int64_t> sizes = memory_sizes(slots);
  int64_t freed = 0;
  for (size_t i = 0; i < slots.size(); ++i) {
    slots[i]->file()->if_unowned([&] {
      if (!slots[i]->try_clear()) return;
      folder_->remove(slots[i]->file()->name());
      freed += sizes[i];
    });
  }
  remove_leftovers();
  return freed;
}

void Node::remove_leftovers() {
  const std::vector<std::string> names = folder_->list();
  for (const std::string& name : names) {
    if (!name.ends_with(SharedFolder::kUnfinished)) continue;
    // A file is locked by its owner before it gets its size.
    const auto file = folder_->open_file(name);
    if (file && file->size() > 0) file->if_unowned([&] { folder_->remove(name); });
  }
  frozen_->sweep(names, [&] { return frozen_ids_in(slots()); });
}

Slots Node::slots() {
  const MutexLock lock(mutex_);
  for (const std::string& name : folder_->list()) {
    if (!is_slot(name) || mapped_.contains(name)) continue;
    if (auto slot = open_slot(name)) mapped_[name] = std::move(slot);
  }
  std::erase_if(mapped_, [](const auto& named) {
    const Slot& slot = *named.second;
    return slot.file()->is_removed() && !slot.status().is_pending() && slot.file()->if_unowned();
  });
  Slots slots;
  for (const auto& [name, slot] : mapped_) slots.push_back(slot);
  return slots;
}

std::unique_ptr<SharedFile> Node::try_become_agent(const std::string& run) const {
  auto lock = folder_->touch(kAgentLock);
  if (!lock->try_own()) return nullptr;
  ignore_errors([&] { lock->set_text(run); });  // Shared memory may be full.
  return lock;
}

Listener Node::listen() const { return Listener(folder_->address_of(kAgentSocket)); }

std::optional<Connection> Node::connect() const {
  return Connection::to(folder_->address_of(kAgentSocket));
}

std::string Node::run() {
  const std::vector<SlotView> views = look_at(slots());
  if (!views.empty()) return views[0].header.target.run;
  const auto lock = folder_->open_file(kAgentLock);
  return lock ? lock->text() : "";
}

}  // namespace shardkeep
