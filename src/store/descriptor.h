// File descriptors and errno, for the POSIX parts of this layer.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

namespace shardkeep {

// Owns a descriptor, or holds -1.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept { swap(other); }
  Descriptor& operator=(Descriptor&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Descriptor();

  // Makes a descriptor that a forked child does not keep. A data loader's worker may outlive its
  // trainer, and must not keep the trainer's locks and connections alive.
  static Descriptor uninherited(int fd);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  void swap(Descriptor& other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(uninherited_, other.uninherited_);
  }

  int fd_ = -1;
  bool uninherited_ = false;
};

// While the result is held, a fork on another thread waits. Hold it between creating something that
// no child may inherit and marking it so.
std::unique_lock<std::mutex> hold_off_forks();

// Makes a system call again for as long as a signal interrupts it.
template <typename Call>
auto uninterrupted(const Call& call) {
  while (true) {
    const auto result = call();
    if (result >= 0 || errno != EINTR) return result;
  }
}

// MADV_POPULATE_READ, which older C libraries do not name and older kernels refuse.
constexpr int kPopulateRead = 22;

// ESTALE does not count: NFS gives it for a removed file, but also while a server fails over.
inline bool is_absent(int code) { return code == ENOENT || code == ENOTDIR; }

// Whether a call has failed for want of a server or of resources, and may work if it is made again.
bool is_transient(int code);

// Fails with "cannot <action> <path>" and what errno says.
[[noreturn]] void fail_errno(std::string_view action, const std::string& path);

}  // namespace shardkeep
