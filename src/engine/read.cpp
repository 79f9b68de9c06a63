#include "engine/read.h"

#include <array>
#include <map>

#include "base/error.h"
#include "base/mutex.h"
#include "base/text.h"
#include "engine/crc_verifier.h"
#include "kernels/checksum.h"
#include "store/mapping.h"

namespace shardkeep {
namespace {

// Small enough to be still in the second-level cache when it is verified and scattered.
constexpr int64_t kWindow = kBlocksAtOnce * kBlockSize;
// Without checksums an element may start in a window and end past it.
constexpr int64_t kOverhang = 16;
constexpr int64_t kTaskBytes = 8 * kMiB;
// A huge page. A smaller range is not worth a view. With larger ones the readers of a file are too
// far apart for the kernel to read ahead of them.
constexpr int64_t kView = 2 * kMiB;

// Remote storage takes about as long to answer a request as to send this much.
constexpr int64_t kBridgedGap = kMiB;

// How the memory bound is shared out: half for buffers, and half for views of the files or for the
// client of remote storage.
class Readers {
 public:
  // `request` is the most that is asked of remote storage at once; 0 for other storage.
  Readers(const IoOptions& io, int64_t request)
      : is_distant_(request > 0),
        window_(std::max(kWindow, request)),
        // Even with one core, some wait for storage while another verifies.
        count_(static_cast<int>(std::clamp<int64_t>(
            io.max_memory / 2 / (is_distant_ ? window_ : stride()), 1,
            io.is_serial ? 1
                         : std::max(is_distant_ ? kRequestsInFlight : kLeastReaders, io.threads)))),
        may_view_(!is_distant_ && io.max_memory / 2 / count_ >= kView),
        buffers_(new std::byte[static_cast<size_t>(count_ * stride())]) {}

  static int64_t request_within(int64_t max_memory) {
    return std::clamp(round_down(max_memory / 2 / kRequestsInFlight, kBlockSize), kWindow,
                      kTaskBytes);
  }

  int count() const { return count_; }
  bool is_distant() const { return is_distant_; }
  int64_t window() const { return window_; }
  bool may_view() const { return may_view_; }
  int64_t task_bytes() const {
    if (is_distant_) return window_;
    return may_view_ ? kView : kTaskBytes;
  }
  std::byte* buffer(int worker) const { return buffers_.get() + (worker * stride()); }

 private:
  static constexpr int kLeastReaders = 4;
  static constexpr int kRequestsInFlight = 8;
  int64_t stride() const { return window_ + kIoAlignment; }

  bool is_distant_;
  int64_t window_;
  int count_;
  bool may_view_;
  std::unique_ptr<std::byte[]> buffers_;
};

// A computation reads its inputs a little at a time. While one of these lives, the files that its
// thread has read last stay open.
class KeptFiles {
 public:
  KeptFiles() {
    if (current_ == nullptr) current_ = this;
  }
  ~KeptFiles() {
    if (current_ == this) current_ = nullptr;
  }
  KeptFiles(const KeptFiles&) = delete;
  KeptFiles& operator=(const KeptFiles&) = delete;

  static bool is_remote(const Sources& sources, const Source& source) {
    return current_ == nullptr ? sources.store->is_remote(source.path)
                               : current_->kept(sources, source).is_remote;
  }
  static std::shared_ptr<const ReadFile> open(const Sources& sources, const Source& source) {
    if (current_ == nullptr) return open_source(*sources.store, source);
    std::shared_ptr<const ReadFile>& file = current_->kept(sources, source).file;
    if (!file) file = open_source(*sources.store, source);
    return file;
  }

 private:
  struct Kept {
    std::shared_ptr<Files> store;
    std::string path;
    bool is_remote;
    std::shared_ptr<const ReadFile> file;
  };

  Kept& kept(const Sources& sources, const Source& source) {
    constexpr size_t kMostKept = 8;
    for (Kept& kept : files_) {
      if (kept.store == sources.store && kept.path == source.path) return kept;
    }
    if (files_.size() == kMostKept) files_.erase(files_.begin());
    files_.push_back({sources.store, source.path, sources.store->is_remote(source.path), nullptr});
    return files_.back();
  }

  static inline thread_local KeptFiles* current_ = nullptr;
  std::vector<Kept> files_;
};

// For each remote file that is read, the bytes that are wanted of it.
using RemoteFiles = std::map<uint32_t, int64_t>;

RemoteFiles remote_files(const Sources& sources, const std::vector<Copy>& copies) {
  RemoteFiles files;
  for (const Copy& copy : copies) files[copy.source] += copy.walk.size() * copy.walk.from_item();
  std::erase_if(files, [&](const auto& file) {
    const Source& source = sources.files.at(file.first);
    return source.computation || !KeptFiles::is_remote(sources, source);
  });
  return files;
}

// Work inside a task has no bound of its own, and takes no more than it reads.
int64_t request_for(const RemoteFiles& files, const IoOptions& io) {
  int64_t wanted = 0;
  for (const auto& [source, bytes] : files) wanted += bytes;
  if (wanted == 0) return 0;
  return io.is_serial ? std::min(kTaskBytes, round_up(wanted, kBlockSize))
                      : Readers::request_within(io.max_memory);
}

// Joins tasks that lie near each other, since the gap costs less than a further request.
std::vector<ReadTask> bridge_gaps(std::vector<ReadTask> tasks, int64_t task_bytes) {
  std::vector<ReadTask> joined;
  for (ReadTask& task : tasks) {
    ReadTask* last = joined.empty() ? nullptr : &joined.back();
    // With a gap between them, they have no copy in common.
    if (last == nullptr || last->source != task.source || task.begin == last->end ||
        task.begin - last->end > kBridgedGap || task.end - last->begin > task_bytes) {
      joined.push_back(std::move(task));
    } else {
      last->end = task.end;
      last->copies.insert(last->copies.end(), task.copies.begin(), task.copies.end());
    }
  }
  return joined;
}

// Opening a remote file takes a request, so its tasks share that.
class OpenFiles {
 public:
  OpenFiles(const Sources& sources, const RemoteFiles& remote, const std::vector<ReadTask>& tasks)
      : sources_(sources) {
    for (const ReadTask& task : tasks) {
      if (remote.contains(task.source)) ++shared_[task.source].tasks_left;
    }
  }

  std::shared_ptr<const ReadFile> for_task(uint32_t number) {
    const Source& source = sources_.files.at(number);
    if (source.computation) return source.computation(sources_);
    const auto found = shared_.find(number);
    if (found == shared_.end()) return KeptFiles::open(sources_, source);
    Shared& shared = found->second;
    const MutexLock lock(shared.mutex);
    if (shared.failure) throw Error(*shared.failure);
    try {
      if (!shared.file) shared.file = KeptFiles::open(sources_, source);
    } catch (const Error& error) {
      shared.failure = error;
      throw;
    }
    return --shared.tasks_left == 0 ? std::move(shared.file) : shared.file;
  }

 private:
  struct Shared {
    Mutex mutex;
    std::shared_ptr<const ReadFile> file SK_GUARDED_BY(mutex);
    std::optional<Error> failure SK_GUARDED_BY(mutex);
    int64_t tasks_left SK_GUARDED_BY(mutex) = 0;
  };
  const Sources& sources_;
  std::map<uint32_t, Shared> shared_;
};

// Calls `damaged(block)` for each block of `bytes`, which start at block boundary `offset`, that
// fails its checksum.
template <typename Damaged>
void verify(std::span<const uint64_t> checksums, int64_t offset, std::span<const std::byte> bytes,
            const Damaged& damaged) {
  for (int64_t block = offset / kBlockSize; !checksums.empty() && !bytes.empty(); ++block) {
    const size_t size = std::min<size_t>(kBlockSize, bytes.size());
    if (checksum(bytes.first(size)) != checksums[static_cast<size_t>(block)]) damaged(block);
    bytes = bytes.subspan(size);
  }
}

std::span<const uint64_t> checksums_of(const Source& source) {
  return source.checksums ? source.checksums() : std::span<const uint64_t>();
}

class TaskReader {
 public:
  TaskReader(const Sources& sources, OpenFiles& files, const ReadTask& task, std::byte* buffer,
             int64_t window)
      : sources_(sources),
        source_(sources.files.at(task.source)),
        task_(task),
        buffer_(buffer),
        window_(source_.computation ? kWindow : window) {
    try {
      file_ = files.for_task(task.source);
      checksums_ = checksums_of(source_);
    } catch (const Error& error) {
      fail(error.fault(), "cannot read {}: {}", names_in(task.begin, task.end), error.what());
    }
  }

  void run(bool may_view) {
    const int64_t size = std::min(task_.end, source_.size) - task_.begin;
    may_view = may_view && size >= kView;
    std::optional<KeptFiles> inputs;
    if (source_.computation) {
      inputs.emplace();
      // It is computed in its place, in steps of the computation's choice.
      if (task_.copies.size() == 1 && is_direct(*task_.copies[0])) window_ = size;
    }
    std::unique_ptr<std::byte[]> wide;
    if (may_view && std::ranges::any_of(task_.copies, &Copy::transposes)) {
      // It takes many rows at once to fill the cache lines that are written.
      window_ = kView;
      wide.reset(buffer_ = new std::byte[kView + kOverhang]);
    } else if (may_view && !checksums_.empty() && is_dense()) {
      view_ = file_->view(task_.begin, size);
    }
    if (view_ && copy_from_view()) return;
    view_ = nullptr;
    copy_all();
  }

 private:
  // Returns false if the file has changed under the view; a plain read then finds the cause.
  bool copy_from_view() {
    try {
      copy_all();
    } catch (const Error&) {
      if (is_intact(view_)) throw;
      return false;
    }
    return is_intact(view_);
  }

  void copy_all() {
    auto next = task_.copies.begin();
    std::vector<const Copy*> active;
    for (int64_t begin = task_.begin; begin < task_.end; begin += window_) {
      const int64_t end = std::min(begin + window_, task_.end);
      std::erase_if(active, [&](const Copy* copy) { return copy->end <= begin; });
      for (; next != task_.copies.end() && (*next)->begin < end; ++next) active.push_back(*next);
      const Copy* only = active.size() == 1 ? active[0] : nullptr;
      // Checksums are of whole blocks.
      if (only != nullptr && is_direct(*only) &&
          (checksums_.empty() || (only->begin <= begin && end <= only->end))) {
        const int64_t low = std::max(begin, only->begin);
        const int64_t high = std::min(end, only->end);
        report(*only, low, high, read_into(low, high, only->to + (low - only->begin)));
      } else {
        scatter(active, begin, end);
      }
    }
  }

  // Whether its bytes can be read straight into their place.
  bool is_direct(const Copy& copy) const {
    return copy.walk.is_plain() && copy.begin % copy.walk.from_item() == 0 &&
           copy.end <= source_.size;
  }

  struct Slice {
    const Copy* copy;
    int64_t first;
    int64_t last;
  };

  // Reads the blocks of a window that hold wanted elements, and copies these to their places.
  void scatter(const std::vector<const Copy*>& active, int64_t begin, int64_t end) {
    int64_t low = end;
    int64_t high = begin;
    slices_.clear();
    for (const Copy* copy : active) {
      const Slice slice{copy, copy->count_before(begin), copy->count_before(end)};
      if (slice.first == slice.last) continue;
      slices_.push_back(slice);
      low = std::min(low, copy->begin + copy->walk.from_offset(slice.first));
      high = std::max(
          high, copy->begin + copy->walk.from_offset(slice.last - 1) + copy->walk.from_item());
    }
    if (slices_.empty()) return;
    if (!checksums_.empty()) {
      low = round_down(low, kBlockSize);
      high = std::min(round_up(high, kBlockSize), source_.size);
    }
    if (high - low > window_ + kOverhang || high > source_.size) {
      fail(Fault::kDamaged, "{} lies outside {}", names_in(begin, end), quote(source_.path));
    }
    const std::byte* window = verified(low, high);
    for (const auto& [copy, first, last] : slices_) {
      const int64_t from = std::max(low, copy->begin);
      report(*copy, from, std::min(high, copy->end), window + (from - low));
      copy->walk.copy(copy->to + copy->walk.to_offset(first),
                      window + (copy->begin + copy->walk.from_offset(first) - low), first, last);
    }
  }

  void report(const Copy& copy, int64_t begin, int64_t end, const std::byte* bytes) const {
    if (!sources_.verifier || !source_.crc_ranges) return;
    sources_.verifier->take(sources_, task_.source, begin,
                            {bytes, static_cast<size_t>(end - begin)}, copy.name);
  }

  // Whether so much of the task's range is wanted that all of it may as well be read.
  bool is_dense() const {
    int64_t wanted = 0;
    for (const Copy* copy : task_.copies) {
      wanted += (copy->count_before(task_.end) - copy->count_before(task_.begin)) *
                copy->walk.from_item();
    }
    return wanted >= (task_.end - task_.begin) / 4;
  }

  void check(int64_t begin, std::span<const std::byte> bytes) const {
    verify(checksums_, begin, bytes, [&](int64_t block) {
      const auto reaches = [&](const Copy* copy) {
        return copy->begin < (block + 1) * kBlockSize && block * kBlockSize < copy->end;
      };
      if (std::ranges::any_of(task_.copies, reaches)) fail_damaged(block);
    });
  }

  // The bytes of a range, in the view or in the buffer.
  const std::byte* verified(int64_t begin, int64_t end) const {
    if (!view_) return read_into(begin, end, buffer_);
    const std::byte* bytes = view_.get() + (begin - task_.begin);
    check(begin, {bytes, static_cast<size_t>(end - begin)});
    return bytes;
  }

  std::byte* read_into(int64_t begin, int64_t end, std::byte* to) const {
    if (!view_) {
      const std::span bytes(to, static_cast<size_t>(end - begin));
      file_->read(begin, bytes);
      check(begin, bytes);
      return to;
    }
    std::array<uint64_t, kWindow / kBlockSize> found{};
    const int64_t first = begin / kBlockSize;
    const int64_t count = (end - begin) / kBlockSize;
    kernels().copy_and_checksum(to, view_.get() + (begin - task_.begin), kBlockSize, count,
                                found.data());
    for (int64_t i = 0; i < count; ++i) {
      const auto block = static_cast<size_t>(first + i);
      if (found[static_cast<size_t>(i)] != checksums_[block]) fail_damaged(first + i);
    }
    return to;
  }

  [[noreturn]] void fail_damaged(int64_t block) const {
    const int64_t from = block * kBlockSize;
    const int64_t until = std::min(from + kBlockSize, source_.size);
    fail(Fault::kDamaged, "cannot read {}: {} ({}) is damaged: bytes {} to {} fail their checksum",
         names_in(from, until), quote(source_.path), source_.role, from, until);
  }

  std::string names_in(int64_t begin, int64_t end) const {
    constexpr size_t kMostNames = 24;
    std::vector<std::string> names;
    for (const Copy* copy : task_.copies) {
      if (copy->begin < end && begin < copy->end && (names.empty() || names.back() != copy->name)) {
        names.emplace_back(copy->name);
      }
    }
    return quote_some(names, kMostNames);
  }

  const Sources& sources_;
  const Source& source_;
  const ReadTask& task_;
  std::byte* buffer_;
  int64_t window_;
  std::shared_ptr<const ReadFile> file_;
  std::span<const uint64_t> checksums_;
  std::shared_ptr<const std::byte> view_;
  std::vector<Slice> slices_;
};

}  // namespace

void run_copies(const Sources& sources, const std::vector<Copy>& copies, const IoOptions& io,
                ReadStaging* staging) {
  const RemoteFiles remote = remote_files(sources, copies);
  const Readers readers(io, request_for(remote, io));
  std::vector<ReadTask> tasks = plan_reads(copies, kBlockSize, readers.task_bytes());
  if (readers.is_distant()) tasks = bridge_gaps(std::move(tasks), readers.task_bytes());
  if (staging != nullptr) tasks = staging->arrange(std::move(tasks));
  OpenFiles files(sources, remote, tasks);
  run_tasks(io, std::ssize(tasks), readers.count(), [&](int64_t index, int worker) {
    const ReadTask& task = tasks[static_cast<size_t>(index)];
    const auto read = [&](const ReadTask& given) {
      TaskReader(sources, files, given, readers.buffer(worker), readers.window())
          .run(readers.may_view());
    };
    staging != nullptr ? staging->run(static_cast<size_t>(index), task, read) : read(task);
    io.advance(task.end - task.begin);
  });
}

void read_box(const Sources& sources, std::string_view name, const Item& item, const Box& box,
              DType dtype, std::byte* to, const IoOptions& io) {
  std::vector<Copy> copies;
  plan_copies(name, item, box, Destination::dense(to, box.shape, dtype), copies);
  run_copies(sources, copies, io);
}

void read_region(const Sources& sources, std::string_view name, const Item& item,
                 const Region& region, DType dtype, std::byte* to) {
  for_each_box(region, [&](const Box& box) {
    read_box(sources, name, item, box, dtype, to, IoOptions::serial());
    to += box.volume() * size_of(dtype);
  });
}

std::vector<int64_t> find_damaged_blocks(Files& store, const Source& source, const IoOptions& io) {
  const auto file = open_source(store, source);
  const std::span<const uint64_t> checksums = checksums_of(source);
  const int64_t tasks = ceil_div(source.size, kTaskBytes);
  const Readers readers(io,
                        store.is_remote(source.path) ? Readers::request_within(io.max_memory) : 0);
  Mutex mutex;
  std::vector<int64_t> damaged;
  run_tasks(io, tasks, readers.count(), [&](int64_t task, int worker) {
    const int64_t end = std::min((task + 1) * kTaskBytes, source.size);
    for (int64_t at = task * kTaskBytes; at < end; at += readers.window()) {
      const std::span bytes(readers.buffer(worker),
                            static_cast<size_t>(std::min(readers.window(), end - at)));
      file->read(at, bytes);
      verify(checksums, at, bytes, [&](int64_t block) {
        const MutexLock lock(mutex);
        damaged.push_back(block);
      });
    }
    io.advance(end - (task * kTaskBytes));
  });
  std::ranges::sort(damaged);
  return damaged;
}

}  // namespace shardkeep
