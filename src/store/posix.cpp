// The store for local and network file systems.
#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <filesystem>
#include <system_error>

#include "base/error.h"
#include "base/numbers.h"
#include "base/text.h"
#include "store/descriptor.h"
#include "store/mapping.h"
#include "store/retrying.h"
#include "store/store.h"

namespace shardkeep {
namespace {

// On a network file system, another machine can take a mapped page away.
bool is_local(const Descriptor& fd) {
  struct statfs status{};
  if (::fstatfs(fd.get(), &status) != 0) return false;
  const auto type = static_cast<uint32_t>(status.f_type);
  return type == EXT4_SUPER_MAGIC || type == XFS_SUPER_MAGIC || type == OVERLAYFS_SUPER_MAGIC;
}

bool is_on_network(const struct statfs& status) {
  // NFS, Lustre, GPFS, BeeGFS, Ceph, PanFS, Weka, CIFS, SMB2 and FUSE.
  constexpr std::array<uint32_t, 10> kTypes = {0x6969,     0x0bd00bd0, 0x47504653, 0x19830326,
                                               0x00c36400, 0xaad7aaea, 0x18031977, 0xff534d42,
                                               0xfe534d42, 0x65735546};
  return std::ranges::count(kTypes, static_cast<uint32_t>(status.f_type)) > 0;
}

// Repeats a failed lookup after opening the folder. Without that, NFS remembers for up to a minute
// that a name is not there, or what it stood for.
template <typename Call>
int looking_twice(const std::string& path, const Call& call) {
  const int result = uninterrupted(call);
  if (result >= 0 || (!is_absent(errno) && errno != ESTALE)) return result;
  const Descriptor folder(::open(parent_of(path).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return uninterrupted(call);
}

Descriptor open_path(std::string_view action, const std::string& path, int flags) {
  Descriptor fd(looking_twice(path, [&] { return ::open(path.c_str(), flags | O_CLOEXEC, 0666); }));
  if (!fd) fail_errno(action, path);
  return fd;
}

class PosixReadFile : public ReadFile {
 public:
  // O_NONBLOCK, so that a named pipe is refused below and not waited for.
  explicit PosixReadFile(const std::string& path)
      : path_(path), fd_(open_path("open", path, O_RDONLY | O_NONBLOCK)) {
    struct stat status{};
    if (::fstat(fd_.get(), &status) != 0) fail_errno("examine", path_);
    if (!S_ISREG(status.st_mode)) fail(Fault::kInvalid, "{} is not a regular file", quote(path_));
    ::fcntl(fd_.get(), F_SETFL, 0);
    ::posix_fadvise(fd_.get(), 0, 0, POSIX_FADV_SEQUENTIAL);  // Widens the read-ahead.
    size_ = status.st_size;
  }

  int64_t size() const override { return size_; }

  void read(int64_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      const ssize_t count =
          uninterrupted([&] { return ::pread(fd_.get(), out.data(), out.size(), offset); });
      if (count < 0) fail_errno("read", path_);
      if (count == 0) fail(Fault::kDamaged, "{} is cut off before byte {}", quote(path_), offset);
      offset += count;
      out = out.subspan(static_cast<size_t>(count));
    }
  }

  std::shared_ptr<const std::byte> view(int64_t offset, int64_t size) const override {
    return is_local(fd_) ? map_for_reading(fd_.get(), offset, size) : nullptr;
  }

  void uncache(int64_t end) const override {
    ::posix_fadvise(fd_.get(), 0, end, POSIX_FADV_DONTNEED);
  }

 private:
  std::string path_;
  Descriptor fd_;
  int64_t size_ = 0;
};

class PosixWriteFile : public WriteFile {
 public:
  PosixWriteFile(const std::string& path, int64_t size, FileUse use, bool is_new = true)
      : path_(path),
        fd_(is_new ? open_path("create", path, O_WRONLY | O_CREAT | O_EXCL)
                   : open_path("open", path, O_WRONLY)),
        size_(size),
        is_bulk_(use == FileUse::kBulk) {
    if (!is_bulk_) return;
    padded_ = size % kIoAlignment != 0;
    // A second descriptor, so that a write which direct I/O refuses can fall back on the first.
    direct_fd_ = Descriptor(::open(path.c_str(), O_WRONLY | O_DIRECT | O_CLOEXEC));
    direct_ = static_cast<bool>(direct_fd_);
    if (!is_new) return;
    // Writes within a file's size run in parallel; those that extend it take turns.
    const int64_t padded = round_up(size, kIoAlignment);
    if (uninterrupted([&] { return ::fallocate(fd_.get(), 0, 0, padded); }) != 0 &&
        (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
      fail_errno(fmt::format("reserve {} for", format_bytes(size)), path_);
    }
  }

  void write(int64_t offset, std::span<const std::byte> bytes) override {
    while (!bytes.empty()) {
      const bool direct = direct_;
      const int fd = direct ? direct_fd_.get() : fd_.get();
      const ssize_t count =
          uninterrupted([&] { return ::pwrite(fd, bytes.data(), bytes.size(), offset); });
      if (count < 0 && direct && (errno == EINVAL || errno == EFAULT)) {
        direct_ = false;
        continue;
      }
      if (count == 0) errno = EIO;
      if (count <= 0) fail_errno("write", path_);
      if (is_bulk_ && !direct) write_through(offset, count);
      offset += count;
      bytes = bytes.subspan(static_cast<size_t>(count));
    }
  }

  bool is_direct() const override { return direct_; }

  void finish() override {
    if (padded_ && uninterrupted([&] { return ::ftruncate(fd_.get(), size_); }) != 0) {
      fail_errno("truncate", path_);
    }
    if (uninterrupted([&] { return ::fsync(fd_.get()); }) != 0) fail_errno("sync", path_);
    if (is_bulk_ && !direct_) ::posix_fadvise(fd_.get(), 0, 0, POSIX_FADV_DONTNEED);
  }

 private:
  // Without direct I/O, a checkpoint would push the training data out of the page cache. A failure
  // that is reported here is not reported again by the fsync.
  void write_through(int64_t offset, int64_t size) const {
    constexpr unsigned kAll =
        SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    if (uninterrupted([&] { return ::sync_file_range(fd_.get(), offset, size, kAll); }) != 0 &&
        errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP && errno != EPERM) {
      fail_errno("write", path_);
    }
    ::posix_fadvise(fd_.get(), offset, size, POSIX_FADV_DONTNEED);
  }

  std::string path_;
  Descriptor fd_;
  Descriptor direct_fd_;
  std::atomic<bool> direct_ = false;
  int64_t size_;
  bool is_bulk_;
  bool padded_ = false;
};

struct PosixLock : Lock {
  // A child that is about to run another program may still have a copy of the descriptor.
  ~PosixLock() override { ::flock(fd.get(), LOCK_UN); }
  Descriptor fd;
};

bool has_name(const Descriptor& fd, const std::string& path) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(fd.get(), &opened) == 0 && ::stat(path.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

class PosixStore : public Store {
 public:
  std::unique_ptr<ReadFile> open(const std::string& path) override {
    return std::make_unique<PosixReadFile>(path);
  }

  bool is_remote(const std::string& path) override {
    struct statfs found{};
    if (::statfs(path.c_str(), &found) == 0) return is_on_network(found);
    const std::string parent = parent_of(path);
    return parent.size() < path.size() && is_remote(parent);
  }

  std::unique_ptr<WriteFile> create(const std::string& path, int64_t size, FileUse use) override {
    return std::make_unique<PosixWriteFile>(path, size, use);
  }

  std::unique_ptr<WriteFile> reopen(const std::string& path, int64_t size) override {
    return std::make_unique<PosixWriteFile>(path, size, FileUse::kBulk, false);
  }

  bool rename(const std::string& from, const std::string& to, Replace replace) override {
    if (replace == Replace::kNo) {
      if (::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0) {
        return true;
      }
      // NFS lacks that call but has links. A file system with neither gets a stat and a rename.
      if (errno != EEXIST && ::link(from.c_str(), to.c_str()) == 0) {
        ::unlink(from.c_str());
        return true;
      }
      if (errno == EEXIST || status(to)) return false;
    }
    if (::rename(from.c_str(), to.c_str()) != 0) fail_errno("rename", from);
    return true;
  }

  int64_t append(const std::string& path, std::string_view text) override {
    const Descriptor fd =
        open_path("open", path, O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW | O_NONBLOCK);
    if (uninterrupted([&] { return ::write(fd.get(), text.data(), text.size()); }) < 0) {
      fail_errno("write", path);
    }
    return ::lseek(fd.get(), 0, SEEK_CUR);
  }

  bool link(const std::string& from, const std::string& to) override {
    if (::link(from.c_str(), to.c_str()) != 0) return false;
    const Descriptor fd = open_path("open", to, O_RDONLY);  // Syncs the file's count of links.
    if (uninterrupted([&] { return ::fsync(fd.get()); }) != 0) fail_errno("sync", to);
    return true;
  }

  void remove(const std::string& path) override {
    if (::unlink(path.c_str()) != 0 && !is_absent(errno)) fail_errno("remove", path);
  }

  std::unique_ptr<Lock> try_lock(const std::string& path, Locking how) override {
    const auto open_as = [&](int mode) {
      return Descriptor::uninherited(
          uninterrupted([&] { return ::open(path.c_str(), mode | O_NONBLOCK | O_CLOEXEC); }));
    };
    const bool exclusive = how == Locking::kExclusive;
    auto lock = std::make_unique<PosixLock>();
    // Tries again if the file was replaced between the opening and the locking.
    constexpr int kMostTries = 8;
    for (int i = 0; i < kMostTries; ++i) {
      lock->fd = open_as(exclusive ? O_RDWR : O_RDONLY);  // NFS locks exclusively only for writers.
      if (!lock->fd && exclusive) lock->fd = open_as(O_RDONLY);
      if (!lock->fd) fail_errno("open", path);
      if (::flock(lock->fd.get(), (exclusive ? LOCK_EX : LOCK_SH) | LOCK_NB) != 0) {
        if (errno == EWOULDBLOCK) return nullptr;
        if (errno == EIO || is_transient(errno)) fail_errno("lock", path);
        return lock;  // This file system has no locks.
      }
      if (has_name(lock->fd, path)) break;
    }
    return lock;
  }

  bool make_folder(const std::string& path) override {
    if (::mkdir(path.c_str(), 0777) == 0) return true;
    if (errno != EEXIST) fail_errno("create the folder", path);
    return false;
  }

  void remove_folder(const std::string& path) override {
    if (::rmdir(path.c_str()) != 0 && !is_absent(errno) && errno != ENOTEMPTY && errno != EEXIST) {
      fail_errno("remove the folder", path);
    }
  }

  void sync_folder(const std::string& path) override {
    Descriptor fd;
    try {
      fd = open_path("open the folder", path, O_RDONLY | O_DIRECTORY);
    } catch (const Error& error) {
      if (error.fault() != Fault::kIo) throw;
      throw TransientError(error.what());  // Unlike the sync, this can be tried again.
    }
    // EINVAL comes from file systems whose folders cannot be, and need not be, synced.
    if (uninterrupted([&] { return ::fsync(fd.get()); }) != 0 && errno != EINVAL) {
      fail_errno("sync the folder", path);
    }
  }

  std::vector<std::string> list(const std::string& path) override {
    const std::unique_ptr<DIR, int (*)(DIR*)> folder(::opendir(path.c_str()), ::closedir);
    std::vector<std::string> names;
    while (folder != nullptr) {
      errno = 0;
      const dirent* entry = ::readdir(folder.get());
      if (entry == nullptr) break;
      const std::string_view name = entry->d_name;
      if (name != "." && name != "..") names.emplace_back(name);
    }
    if (errno != 0 && !is_absent(errno)) fail_errno("list", path);
    return names;
  }

  std::optional<FileStatus> status(const std::string& path) override {
    struct stat found{};
    if (looking_twice(path, [&] { return ::lstat(path.c_str(), &found); }) != 0) {
      if (is_absent(errno)) return std::nullopt;
      fail_errno("examine", path);
    }
    const bool is_link = S_ISLNK(found.st_mode);
    if (is_link && ::stat(path.c_str(), &found) != 0) {
      if (!is_absent(errno) && errno != ELOOP) fail_errno("follow the link", path);
      return FileStatus{.is_link = true, .is_dangling = true};
    }
    uint64_t stamp = 0;
    for (const timespec& time : {found.st_mtim, found.st_ctim})
      stamp =
          mix(mix(stamp, static_cast<uint64_t>(time.tv_sec)), static_cast<uint64_t>(time.tv_nsec));
    return FileStatus{.is_folder = S_ISDIR(found.st_mode),
                      .is_link = is_link,
                      .size = found.st_size,
                      .stamp = stamp,
                      .is_special = !S_ISDIR(found.st_mode) && !S_ISREG(found.st_mode),
                      .inode = found.st_ino};
  }

  std::string canonical(const std::string& path) override {
    std::error_code error;
    const auto resolved =
        std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
    errno = error.value();
    if (error) fail_errno("resolve", path);
    return join_path(parent_of(resolved.string()), file_name_of(resolved.string()));
  }
};

}  // namespace

std::shared_ptr<Store> posix_store() { return std::make_shared<PosixStore>(); }

}  // namespace shardkeep
