#include "store/mapping.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>

#include "store/descriptor.h"

namespace shardkeep {
namespace {

// One mapping, as the handler sees it.
struct GuardedRange {
  std::atomic<void*> begin = nullptr;  // Null while the entry is free.
  std::atomic<size_t> size = 0;
  std::atomic<bool> has_faulted = false;
};

// All but `has_faulted` changes only under `hold_off_forks`, so a child inherits it whole.
struct BusGuard {
  std::array<GuardedRange, 256> ranges;
  int users = 0;
  struct sigaction previous{};
  // The program set a handler over ours. That may pass signals on to ours, so ours must never be
  // put over it again.
  bool is_displaced = false;
};

constinit BusGuard bus_guard;

bool replace_lost_pages(const void* address) {
  for (GuardedRange& range : bus_guard.ranges) {
    void* begin = range.begin;
    const size_t size = range.size;
    const uintptr_t at = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin);
    if (begin == nullptr || at >= size || range.begin != begin) continue;
    range.has_faulted = true;
    return ::mmap(begin, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) !=
           MAP_FAILED;
  }
  return false;
}

// Does what the kernel would have done without our handler.
void forward_bus_error(int number, siginfo_t* info, void* context) {
  const struct sigaction previous = bus_guard.previous;
  if (previous.sa_handler == SIG_IGN && info->si_code <= 0) return;
  const bool is_handled = previous.sa_handler != SIG_DFL && previous.sa_handler != SIG_IGN;
  const auto flags = static_cast<unsigned>(previous.sa_flags);
  if (!is_handled || (flags & SA_RESETHAND) != 0) static_cast<void>(std::signal(number, SIG_DFL));
  if (!is_handled) {
    static_cast<void>(std::raise(number));
  } else if ((flags & SA_SIGINFO) != 0) {
    previous.sa_sigaction(number, info, context);
  } else {
    previous.sa_handler(number);
  }
}

void on_bus_error(int number, siginfo_t* info, void* context) {
  const int code = errno;
  const bool is_ours = info->si_code > 0 && replace_lost_pages(info->si_addr);
  errno = code;
  if (!is_ours) forward_bus_error(number, info, context);
}

// Whether our handler is in place afterwards.
bool install_bus_handler() {
  struct sigaction action{};
  if (::sigaction(SIGBUS, nullptr, &action) != 0) return false;
  if (action.sa_sigaction == on_bus_error) return true;
  if (bus_guard.users > 0 || bus_guard.is_displaced) return false;
  bus_guard.previous = action;
  action.sa_sigaction = on_bus_error;
  action.sa_flags =
      static_cast<int>((static_cast<unsigned>(action.sa_flags) & ~SA_RESETHAND) | SA_SIGINFO);
  return ::sigaction(SIGBUS, &action, nullptr) == 0;
}

// Returns null if the range cannot be guarded.
GuardedRange* guard_range(void* begin, size_t size) {
  sigset_t blocked;  // A fault on a thread that blocks the signal ends the process.
  if (::pthread_sigmask(SIG_BLOCK, nullptr, &blocked) != 0 || ::sigismember(&blocked, SIGBUS) != 0)
    return nullptr;
  const auto lock = hold_off_forks();
  auto* range = std::ranges::find_if(bus_guard.ranges,
                                     [](const GuardedRange& one) { return one.begin == nullptr; });
  if (range == bus_guard.ranges.end() || !install_bus_handler()) return nullptr;
  ++bus_guard.users;
  range->has_faulted = false;
  range->size = size;
  range->begin = begin;
  return range;
}

void release_range(GuardedRange& range) {
  const auto lock = hold_off_forks();
  range.begin = nullptr;
  if (--bus_guard.users > 0) return;
  struct sigaction action{};
  ::sigaction(SIGBUS, nullptr, &action);
  if (action.sa_sigaction == on_bus_error) {
    ::sigaction(SIGBUS, &bus_guard.previous, nullptr);
  } else {
    bus_guard.is_displaced = true;
  }
}

// The deleter of a view, which also keeps what `is_intact` needs.
struct Unmapper {
  GuardedRange* range;
  int fd;
  struct stat status;

  void operator()(const std::byte* /*view*/) const {
    void* begin = range->begin;
    const size_t size = range->size;
    release_range(*range);
    ::munmap(begin, size);
  }
};

}  // namespace

std::shared_ptr<const std::byte> map_for_reading(int fd, int64_t offset, int64_t size) {
  struct stat status{};
  if (::fstat(fd, &status) != 0 || offset + size > status.st_size) return nullptr;
  const auto length = static_cast<size_t>(size);
  void* data = ::mmap(nullptr, length, PROT_READ, MAP_SHARED, fd, offset);
  if (data == MAP_FAILED) return nullptr;
  GuardedRange* range = guard_range(data, length);
  if (range == nullptr) {
    ::munmap(data, length);
    return nullptr;
  }
  std::shared_ptr<const std::byte> view(static_cast<const std::byte*>(data),
                                        Unmapper{range, fd, status});
  ::madvise(data, length, MADV_HUGEPAGE);  // Reads, caches and maps in pages of 2 MiB.
  // Populating turns a read error into a return value.
  return ::madvise(data, length, kPopulateRead) == 0 ? view : nullptr;
}

// A cut within the last page raises no signal, so the file itself is asked too.
bool is_intact(const std::shared_ptr<const std::byte>& view) {
  const Unmapper* mapped = std::get_deleter<Unmapper>(view);
  if (mapped == nullptr) return true;
  const struct stat& before = mapped->status;
  struct stat now{};
  return !mapped->range->has_faulted && ::fstat(mapped->fd, &now) == 0 &&
         now.st_size == before.st_size && now.st_mtim.tv_sec == before.st_mtim.tv_sec &&
         now.st_mtim.tv_nsec == before.st_mtim.tv_nsec;
}

}  // namespace shardkeep
