// A library for LD_PRELOAD that makes calls on a run fail, in real trainers and agents.
//
// It acts on paths under $STORAGE_FAULTS that have "/run" in them. The symbolic link
// $STORAGE_FAULTS/fault says how: "<errno> <one call in so many> <from> <until>", in seconds of the
// monotonic clock. Each error adds a byte to $STORAGE_FAULTS/injected.
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdarg>
#include <cstdlib>
#include <sstream>
#include <string>

namespace {

template <typename Function>
Function* next(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

std::string link_text(const std::string& path) {
  std::string text(4096, '\0');
  const ssize_t size = readlink(path.c_str(), text.data(), text.size());
  return text.substr(0, size < 0 ? 0 : static_cast<size_t>(size));
}

// A call that changes storage fails only with the errors that say that it has done nothing.
bool fails(const char* path, bool changes = false, int fd = -1) {
  const char* const root = std::getenv("STORAGE_FAULTS");
  if (root == nullptr) return false;
  const int before = errno;
  std::istringstream fault(link_text(std::string(root) + "/fault"));
  int code = 0;
  int64_t one_in = 1;
  double from = 0;
  double until = 0;
  fault >> code >> one_in >> from >> until;
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  const double seconds = std::chrono::duration<double>(now).count();
  errno = before;
  if (seconds < from || seconds >= until || now.count() / 100 % one_in != 0) return false;
  if (changes && code != ESTALE && code != EMFILE) return false;
  const std::string name = fd < 0 ? path : link_text("/proc/self/fd/" + std::to_string(fd));
  if (!name.starts_with(root) || name.find("/run", std::string(root).size()) == std::string::npos)
    return false;
  const int tally = openat(AT_FDCWD, (std::string(root) + "/injected").c_str(),
                           O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  [[maybe_unused]] const ssize_t written = write(tally, "!", 1);
  close(tally);
  errno = code;
  return true;
}

}  // namespace

extern "C" {

int open(const char* path, int flags, ...) {
  va_list more;
  va_start(more, flags);
  const int mode = va_arg(more, int);
  va_end(more);
  if (fails(path, (flags & O_ACCMODE) == O_WRONLY)) return -1;
  return openat(AT_FDCWD, path, flags, mode);
}

int lstat(const char* path, struct stat* status) noexcept {
  return fails(path) ? -1 : fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}

int stat(const char* path, struct stat* status) noexcept {
  return fails(path) ? -1 : fstatat(AT_FDCWD, path, status, 0);
}

int mkdir(const char* path, mode_t mode) noexcept {
  return fails(path, true) ? -1 : mkdirat(AT_FDCWD, path, mode);
}

int unlink(const char* path) noexcept {
  return fails(path, true) ? -1 : unlinkat(AT_FDCWD, path, 0);
}

DIR* opendir(const char* path) {
  static auto* const real = next<DIR*(const char*)>("opendir");
  return fails(path) ? nullptr : real(path);
}

ssize_t pread(int fd, void* buffer, size_t size, off_t offset) {
  static auto* const real = next<ssize_t(int, void*, size_t, off_t)>("pread");
  return fails("", false, fd) ? -1 : real(fd, buffer, size, offset);
}
}
