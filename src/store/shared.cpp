#include "store/shared.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <climits>

#include "base/numbers.h"
#include "base/text.h"
#include "store/store.h"

namespace shardkeep {
namespace {

struct stat status_of(const Descriptor& fd) {
  struct stat status{};
  ::fstat(fd.get(), &status);
  return status;
}

bool try_flock(const Descriptor& fd, int kind) { return ::flock(fd.get(), kind | LOCK_NB) == 0; }

// Returns false, with errno set, if the tmpfs refuses.
bool reserve(const Descriptor& fd, int64_t size, const Backing& backing) {
  // In steps, because a signal undoes the whole of the call that it interrupts.
  constexpr int64_t kStep = 16 * kMiB;
  constexpr int kMostFailures = 8;  // In a row: the kernel is too old, or memory too fragmented.
  if (::ftruncate(fd.get(), size) != 0) return false;
  const Memory memory = Memory::map_shared(fd.get(), size);
  memory.prefer_node(backing.numa_node);
  int failures = 0;
  for (int64_t done = 0; done < size; done += kStep) {
    if (backing.check_room) backing.check_room(size - done);
    const int64_t end = std::min(done + kStep, size);
    // Mapping a file of small pages takes as long as copying it, in each process that does so.
    for (int64_t at = done; at + Memory::kHugePage <= end && failures < kMostFailures;
         at += Memory::kHugePage)
      failures = ::fallocate(fd.get(), 0, at, 1) == 0 && memory.make_huge(at) ? 0 : failures + 1;
    if (uninterrupted([&] { return ::fallocate(fd.get(), 0, done, end - done); }) != 0)
      return false;
  }
  return true;
}

}  // namespace

bool SharedFile::is_removed() const { return status_of(fd_).st_nlink == 0; }

int64_t SharedFile::size() const { return status_of(fd_).st_size; }

Memory SharedFile::map() const { return Memory::map_shared(fd_.get(), size()); }

void SharedFile::set_text(std::string_view text) const {
  if (::ftruncate(fd_.get(), 0) != 0 || ::pwrite(fd_.get(), text.data(), text.size(), 0) < 0) {
    fail_errno("write", name_);
  }
}

std::string SharedFile::text() const {
  std::string text(PATH_MAX, '\0');
  const ssize_t count = ::pread(fd_.get(), text.data(), text.size(), 0);
  text.resize(static_cast<size_t>(std::max<ssize_t>(count, 0)));
  return text;
}

bool SharedFile::try_own() const { return try_flock(fd_, LOCK_EX); }

void SharedFile::disown() const { ::flock(fd_.get(), LOCK_UN); }

bool SharedFile::if_unowned(const std::function<void()>& work) const {
  if (!try_flock(fd_, LOCK_SH)) return false;
  if (work) work();
  disown();
  return true;
}

std::unique_ptr<SharedFolder> SharedFolder::open(const std::string& path) {
  const auto no_fork = hold_off_forks();
  Descriptor fd = Descriptor::uninherited(
      ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (!fd && errno == ENOENT) return nullptr;
  if (!fd) fail_errno("open the folder", path);
  const struct stat status = status_of(fd);
  if (status.st_uid != ::geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    fail(Fault::kIo, "{} belongs to another user, or is open to others; remove it", quote(path));
  }
  return std::make_unique<SharedFolder>(path, std::move(fd));
}

std::unique_ptr<SharedFolder> SharedFolder::join(const std::string& path) {
  std::unique_ptr<SharedFolder> folder;
  // Another process may be dissolving the folder just now.
  const bool joined = retry_for(Seconds(30), [&] {
    if (::mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
      fail_errno("create the folder", path);
    }
    folder = open(path);
    return folder && try_flock(folder->fd_, LOCK_SH) && !folder->is_removed();
  });
  if (!joined) fail(Fault::kIo, "cannot lock {}", quote(path));
  return folder;
}

std::string SharedFolder::address_of(std::string_view name) const {
  return fmt::format("/proc/self/fd/{}/{}", fd_.get(), name);
}

bool SharedFolder::is_removed() const {
  // Not all file systems count a folder's links.
  struct stat named{};
  if (::lstat(path_.c_str(), &named) != 0) return is_absent(errno);
  return named.st_ino != status_of(fd_).st_ino;
}

std::vector<std::string> SharedFolder::list() const { return posix_store()->list(address_of("")); }

Descriptor SharedFolder::open_at(const std::string& name, int flags) const {
  const auto no_fork = hold_off_forks();
  return Descriptor::uninherited(::openat(
      fd_.get(), name.c_str(), flags | O_RDWR | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR));
}

std::unique_ptr<SharedFile> SharedFolder::open_file(const std::string& name) const {
  Descriptor fd = open_at(name, 0);
  if (!fd && errno == ENOENT) return nullptr;
  if (!fd) fail_errno("open", join_path(path_, name));
  return std::make_unique<SharedFile>(name, std::move(fd));
}

std::unique_ptr<SharedFile> SharedFolder::touch(const std::string& name) const {
  Descriptor fd = open_at(name, O_CREAT);
  if (!fd) fail_errno("create", join_path(path_, name));
  return std::make_unique<SharedFile>(name, std::move(fd));
}

std::unique_ptr<SharedFile> SharedFolder::create(const std::string& name, int64_t size,
                                                 const Backing& backing) const {
  const std::string temporary = name + std::string(kUnfinished);
  Descriptor fd = open_at(temporary, O_CREAT | O_EXCL);
  try {
    if (!fd || !try_flock(fd, LOCK_EX) || !reserve(fd, size, backing) ||
        ::renameat(fd_.get(), temporary.c_str(), fd_.get(), name.c_str()) != 0)
      fail_errno(fmt::format("reserve {} in", format_bytes(size)), path_);
  } catch (...) {
    remove(temporary);
    throw;
  }
  return std::make_unique<SharedFile>(name, std::move(fd));
}

void SharedFolder::remove(const std::string& name) const { ::unlinkat(fd_.get(), name.c_str(), 0); }

bool SharedFolder::dissolve(const std::function<bool(const std::string&)>& precious) const {
  ::flock(fd_.get(), LOCK_UN);
  if (!try_flock(fd_, LOCK_EX)) return false;
  const std::vector<std::string> names = list();
  if (!is_removed() && std::ranges::none_of(names, precious)) {
    for (const std::string& name : names) remove(name);
    ::rmdir(path_.c_str());
  }
  ::flock(fd_.get(), LOCK_UN);
  return is_removed();
}

void await_change(const std::atomic<uint32_t>& word, uint32_t seen, Seconds most) {
  const auto nanoseconds = std::chrono::duration_cast<std::chrono::nanoseconds>(most).count();
  const timespec time{nanoseconds / std::nano::den, nanoseconds % std::nano::den};
  ::syscall(SYS_futex, &word, FUTEX_WAIT, seen, &time, nullptr, 0);
}

void announce_change(std::atomic<uint32_t>& word) {
  ++word;
  ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace shardkeep
