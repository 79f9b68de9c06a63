#include "node/persister.h"

#include "node/persist_task.h"
#include "store/machine.h"

namespace shardkeep {
namespace {

// The slots that are pending, no longer being filled, and not in the hands of an earlier task;
// oldest first.
std::vector<SlotView> waiting(const Slots& slots,
                              const std::vector<std::weak_ptr<PersistTask>>& earlier) {
  std::vector<SlotView> views;
  for (const std::shared_ptr<Slot>& slot : slots) {
    const auto holds_it = [&](const std::weak_ptr<PersistTask>& weak) {
      const auto task = weak.lock();
      return task && task->holds(*slot);
    };
    if (std::ranges::any_of(earlier, holds_it)) continue;
    const SlotStatus status = slot->status();
    if (!status.is_pending()) continue;
    slot->beat();
    if (status.copy == CopyState::kCopying) continue;
    if (auto header = slot->header(status)) {
      views.push_back({slot, status, std::move(*header)});
    } else if (slot->status().serial == status.serial && slot->status().is_pending()) {
      slot->set_stage(Stage::kDone, Outcome::kFailed,
                      {Clock::now(), Clock::now(), Fault::kIo, "its slot in memory is damaged"});
    }
  }
  std::ranges::sort(views, {}, [](const SlotView& view) { return view.header.taken; });
  return views;
}

std::vector<SlotView> of_attempt(std::vector<SlotView> views, native::Attempt attempt) {
  std::erase_if(views, [&](const SlotView& view) { return view.attempt() != attempt; });
  return views;
}

}  // namespace

Persister::Persister(std::shared_ptr<Store> store, std::function<Slots()> list,
                     std::shared_ptr<const SharedFile> lock)
    : store_(std::move(store)),
      list_(std::move(list)),
      lock_(std::move(lock)),
      pokes_(std::make_shared<std::atomic<uint32_t>>()),
      thread_([this] { run(); }) {}

Persister::~Persister() {
  stopping_ = true;
  poke();
  thread_.join();
}

void Persister::poke() const { announce_change(*pokes_); }

void Persister::run() {
  yield_to_training();
  std::shared_ptr<PersistTask> task;
  std::vector<std::weak_ptr<PersistTask>> earlier;  // Each lives as long as any of its threads.
  const auto advance = [&] {
    if (task && task->is_over()) earlier.push_back(std::exchange(task, nullptr));
    std::erase_if(earlier, [](const std::weak_ptr<PersistTask>& weak) { return weak.expired(); });
    std::vector<SlotView> views = waiting(list_(), earlier);
    if (task) {
      for (const SlotView& view : of_attempt(views, task->attempt())) task->offer(view);
      return;
    }
    // One look may miss a slot that was queued earlier than one that it saw. A second cannot.
    if (!views.empty()) views = waiting(list_(), earlier);
    if (views.empty()) return;
    task = PersistTask::start(store_, of_attempt(views, views[0].attempt()), lock_,
                              [pokes = pokes_] { announce_change(*pokes); });
  };
  while (true) {
    const uint32_t pokes = *pokes_;
    if (stopping_) return;
    try {
      advance();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // Out of threads, memory or descriptors. If that lasts, the trainers' waits time out.
    }
    await_change(*pokes_, pokes, Seconds(task ? 0.05 : 0.5));
  }
}

}  // namespace shardkeep
