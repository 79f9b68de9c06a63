// A mutex whose use Clang checks: `make lint` fails if a member that is SK_GUARDED_BY a mutex is
// used without it. Other compilers ignore the annotations.
#pragma once

#include <mutex>

#ifdef __clang__
#define SK_ANNOTATE(attribute) __attribute__((attribute))
#else
#define SK_ANNOTATE(attribute)
#endif

// After a data member: it may be used only while `mutex` is held.
#define SK_GUARDED_BY(mutex) SK_ANNOTATE(guarded_by(mutex))
// After the parameters of a function or a lambda: its caller must hold `mutex`.
#define SK_REQUIRES(mutex) SK_ANNOTATE(requires_capability(mutex))

namespace shardkeep {

class SK_ANNOTATE(capability("mutex")) Mutex : public std::mutex {
 public:
  bool try_lock() SK_ANNOTATE(try_acquire_capability(true)) { return mutex::try_lock(); }
};

// Holds a Mutex until the end of the scope. A std::condition_variable can wait on it.
class SK_ANNOTATE(scoped_lockable) MutexLock : public std::unique_lock<std::mutex> {
 public:
  explicit MutexLock(Mutex& mutex) SK_ANNOTATE(acquire_capability(mutex)) : unique_lock(mutex) {}
  // Takes over a mutex after a successful `try_lock`.
  MutexLock(Mutex& mutex, std::adopt_lock_t adopt) SK_REQUIRES(mutex) : unique_lock(mutex, adopt) {}
  ~MutexLock() SK_ANNOTATE(release_capability()) = default;
  void lock() SK_ANNOTATE(acquire_capability()) { unique_lock::lock(); }
  void unlock() SK_ANNOTATE(release_capability()) { unique_lock::unlock(); }
};

}  // namespace shardkeep
