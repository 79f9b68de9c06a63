#include "store/descriptor.h"

#include <fcntl.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <set>
#include <system_error>

#include "base/error.h"
#include "base/mutex.h"
#include "base/text.h"
#include "store/retrying.h"

namespace shardkeep {
namespace {

struct Uninherited {
  Mutex forking;  // Is locked first.
  Mutex mutex;
  std::set<int> descriptors SK_GUARDED_BY(mutex);
};

Uninherited& registry();

void before_fork() {
  registry().forking.lock();
  registry().mutex.lock();
}

void after_fork() {
  registry().mutex.unlock();
  registry().forking.unlock();
}

// Points the descriptors at /dev/null. Their numbers stay taken, because the child may still
// destroy its copies of the objects that own them.
void drop_in_child() SK_REQUIRES(registry().mutex) {
  const int nothing = ::open("/dev/null", O_RDONLY | O_CLOEXEC);
  for (const int fd : registry().descriptors) ::dup3(nothing, fd, O_CLOEXEC);
  ::close(nothing);
  after_fork();
}

// Never destroyed: threads may close descriptors while the process exits.
Uninherited& registry() {
  static Uninherited* const made = [] {
    auto* const fresh = new Uninherited;
    ::pthread_atfork(before_fork, after_fork, drop_in_child);
    return fresh;
  }();
  return *made;
}

}  // namespace

std::unique_lock<std::mutex> hold_off_forks() {
  return std::unique_lock<std::mutex>(registry().forking);
}

Descriptor Descriptor::uninherited(int fd) {
  Descriptor owner(fd);
  if (!owner) return owner;
  const MutexLock lock(registry().mutex);
  registry().descriptors.insert(fd);
  owner.uninherited_ = true;
  return owner;
}

Descriptor::~Descriptor() {
  if (uninherited_) {
    const MutexLock lock(registry().mutex);
    registry().descriptors.erase(fd_);
  }
  if (fd_ >= 0) ::close(fd_);
}

bool is_transient(int code) {
  constexpr std::array kCodes = {ESTALE,       EMFILE,   ENFILE,       ENOMEM,    EAGAIN,
                                 ETIMEDOUT,    ENOTCONN, ECONNABORTED, ESHUTDOWN, EHOSTDOWN,
                                 EHOSTUNREACH, ENETDOWN, ENETUNREACH};
  return std::ranges::count(kCodes, code) > 0;
}

void fail_errno(std::string_view action, const std::string& path) {
  const int code = errno;
  const std::string message =
      fmt::format("cannot {} {}: {}", action, quote(path), std::generic_category().message(code));
  if (is_transient(code)) throw TransientError(message);
  if (code == ENAMETOOLONG || code == ELOOP) throw Error(Fault::kInvalid, message);
  throw Error(is_absent(code) ? Fault::kNotFound : Fault::kIo, message);
}

}  // namespace shardkeep
