#include "engine/upload.h"

#include <condition_variable>
#include <deque>

#include "base/mutex.h"
#include "engine/transfer.h"

namespace shardkeep {
namespace {

// A buffer holds at least one block after the widest cast.
constexpr int64_t kLeastBuffer = kMiB;
// A request to remote storage fits, and starting a copy takes less time than the copy.
constexpr int64_t kLargestBuffer = 8 * kMiB;
constexpr int64_t kFewestBuffers = 2;
constexpr int64_t kMostBuffers = 16;

// Elements of a copy, which lie densely and in the order of its walk at `offset` in a buffer.
struct Staged {
  const Copy* copy;
  int64_t first;
  int64_t last;
  int64_t offset;

  int64_t end() const { return offset + ((last - first) * copy->walk.to_item()); }
};

// What `task` has for the device, laid out from `offset` on.
std::vector<Staged> stage(const ReadTask& task, int64_t offset) {
  std::vector<Staged> all;
  for (const Copy* copy : task.copies) {
    if (!is_on_device(copy->to)) continue;
    all.push_back({copy, copy->count_before(task.begin), copy->count_before(task.end),
                   round_up(offset, copy->walk.to_item())});
    offset = all.back().end();
  }
  return all;
}

bool fits(const std::vector<Staged>& staged, int64_t capacity) {
  return staged.empty() || staged.back().end() <= capacity;
}

// By its blocks, or if it has only one, by its copies.
std::array<ReadTask, 2> halves_of(const ReadTask& task) {
  const int64_t middle = task.begin + round_down((task.end - task.begin) / 2, kBlockSize);
  std::array halves{task, task};
  if (middle > task.begin) {
    halves[0].end = halves[1].begin = middle;
    std::erase_if(halves[0].copies, [&](const Copy* copy) { return copy->begin >= middle; });
    std::erase_if(halves[1].copies, [&](const Copy* copy) { return copy->end <= middle; });
  } else {
    const auto half = task.copies.begin() + (std::ssize(task.copies) / 2);
    halves[0].copies.assign(task.copies.begin(), half);
    halves[1].copies.assign(half, task.copies.end());
  }
  return halves;
}

// Neighbouring tasks share a buffer, and the last of them to end sends it. No task waits for
// another, unless all buffers are taken.
class PinnedStaging : public ReadStaging {
 public:
  PinnedStaging(Device& device, int64_t capacity, int64_t buffers)
      : device_(device), capacity_(capacity), unallocated_(buffers) {}

  std::vector<ReadTask> arrange(std::vector<ReadTask> tasks) override {
    std::vector<ReadTask> arranged;
    for (ReadTask& task : tasks) place(std::move(task), arranged);
    return arranged;
  }

  void run(size_t index, const ReadTask& task, const Read& read) override {
    const auto& [load, staged] = shares_[index];
    if (staged.empty()) return read(task);
    try {
      std::byte* const memory = memory_for(*load);
      if (memory == nullptr) return;
      ReadTask into_buffer = task;
      std::vector<Copy> copies;
      copies.reserve(staged.size());
      for (const Copy*& copy : into_buffer.copies) {
        if (!is_on_device(copy->to)) continue;
        const Staged& part = staged[copies.size()];
        Copy& dense = copies.emplace_back(*copy);
        dense.walk = copy->walk.with_dense_target();
        dense.to = memory + (part.offset - (part.first * copy->walk.to_item()));
        copy = &dense;
      }
      read(into_buffer);
      if (--load->tasks_left == 0) send(*load);
    } catch (...) {
      const MutexLock lock(mutex_);
      has_failed_ = true;
      changed_.notify_all();
      throw;
    }
  }

  // Call it when all tasks have run.
  void finish() {
    const MutexLock lock(mutex_);
    for (const std::unique_ptr<Buffer>& buffer : sent_) buffer->transfer.finish();
  }

 private:
  struct Buffer {
    Buffer(Device& device, int64_t size)
        : memory(device.allocate(size)), transfer(&device, Device::Way::kUp) {}
    std::shared_ptr<std::byte> memory;
    Transfer transfer;
  };
  // What goes into one buffer.
  struct Load {
    std::vector<Staged> staged;
    std::atomic<int> tasks_left = 0;
    Mutex mutex;
    std::unique_ptr<Buffer> buffer SK_GUARDED_BY(mutex);
  };
  // A task's part of a load.
  struct Share {
    Load* load;
    std::vector<Staged> staged;
  };

  void place(ReadTask task, std::vector<ReadTask>& arranged) {
    std::vector<Staged> staged =
        stage(task, loads_.empty() ? 0 : loads_.back().staged.back().end());
    if (!staged.empty() && (loads_.empty() || !fits(staged, capacity_))) {
      staged = stage(task, 0);
      if (!fits(staged, capacity_)) {
        for (ReadTask& half : halves_of(task)) {
          if (!half.copies.empty()) place(std::move(half), arranged);
        }
        return;
      }
      loads_.emplace_back();
    }
    for (const Staged& part : staged) {
      std::vector<Staged>& all = loads_.back().staged;
      Staged* const before = all.empty() ? nullptr : &all.back();
      if (before != nullptr && before->copy == part.copy && before->last == part.first) {
        before->last = part.last;
      } else {
        all.push_back(part);
      }
      largest_ = std::max(largest_, part.end());
    }
    Load* const load = staged.empty() ? nullptr : &loads_.back();
    if (load != nullptr) ++load->tasks_left;
    shares_.push_back({load, std::move(staged)});
    arranged.push_back(std::move(task));
  }

  // Null if another task has failed.
  std::byte* memory_for(Load& load) {
    const MutexLock lock(load.mutex);
    if (!load.buffer) load.buffer = take_buffer();
    return load.buffer ? load.buffer->memory.get() : nullptr;
  }

  // Tasks begin in order, so only the newest load can be waiting for one to begin. Every other
  // load that has a buffer will therefore send it.
  std::unique_ptr<Buffer> take_buffer() {
    MutexLock lock(mutex_);
    changed_.wait(lock, [&]() SK_REQUIRES(mutex_) {
      return has_failed_ || unallocated_ > 0 || !sent_.empty();
    });
    if (has_failed_) return nullptr;
    if (unallocated_ > 0) {
      --unallocated_;
      lock.unlock();
      return std::make_unique<Buffer>(device_, std::max<int64_t>(largest_, 1));
    }
    std::unique_ptr<Buffer> buffer = std::move(sent_.front());
    sent_.pop_front();
    lock.unlock();
    buffer->transfer.finish();
    return buffer;
  }

  void send(Load& load) {
    const MutexLock own(load.mutex);
    Buffer& buffer = *load.buffer;
    for (const auto& [copy, first, last, offset] : load.staged) {
      const int64_t item = copy->walk.to_item();
      const StridedView whole{copy->to, copy->walk.shape(), copy->walk.to_strides(), item};
      std::byte* host = buffer.memory.get() + offset;
      whole.cut(first * item, last * item, [&](const StridedView& part) {
        buffer.transfer.add(part, host);
        host += part.bytes();
      });
    }
    buffer.transfer.start();
    const MutexLock lock(mutex_);
    sent_.push_back(std::move(load.buffer));
    changed_.notify_one();
  }

  Device& device_;
  int64_t capacity_;
  int64_t largest_ = 0;  // Of the loads.
  std::deque<Load> loads_;
  std::vector<Share> shares_;  // One for each task.

  Mutex mutex_;
  std::condition_variable changed_;
  int64_t unallocated_ SK_GUARDED_BY(mutex_);
  std::deque<std::unique_ptr<Buffer>> sent_ SK_GUARDED_BY(mutex_);
  bool has_failed_ SK_GUARDED_BY(mutex_) = false;
};

}  // namespace

Uploader::Uploader(Device& device, const IoOptions& io)
    : device_(device),
      io_(io),
      capacity_(std::clamp(round_down(io.max_memory / kMostBuffers, kBlockSize), kLeastBuffer,
                           kLargestBuffer)) {}

void Uploader::plan(std::string_view name, const Item& item, const Box& box, const Destination& to,
                    std::vector<Copy>& copies) const {
  const auto before = std::ssize(copies);
  plan_copies(name, item, box, to, copies);
  const auto repeats = [](const Copy& copy) { return copy.walk.repeats(); };
  if (!is_on_device(to.data) || std::none_of(copies.begin() + before, copies.end(), repeats))
    return;
  // One stored element may fill more than a buffer, so the box is cut into parts that fit.
  copies.erase(copies.begin() + before, copies.end());
  const int64_t most = capacity_ / size_of(to.dtype);
  for (int64_t at = 0; at < box.volume(); at += most) {
    for_each_box({box, at, std::min(at + most, box.volume())}, [&](const Box& part) {
      std::byte* const first = to.data + offset_of(part.offset, box.offset, to.strides);
      plan_copies(name, item, part, {first, to.strides, to.dtype}, copies);
    });
  }
}

void Uploader::run(const Sources& sources, const std::vector<Copy>& copies) const {
  PinnedStaging staging(device_, capacity_,
                        std::clamp(io_.max_memory / 2 / capacity_, kFewestBuffers, kMostBuffers));
  run_copies(sources, copies, io_, &staging);
  staging.finish();
}

}  // namespace shardkeep
