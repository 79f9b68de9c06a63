#include "store/retrying.h"

#include <atomic>

#include "base/mutex.h"
#include "store/url.h"

namespace shardkeep {
namespace {

enum class Repeat : uint8_t { kAfterAnyIoError, kIfTransient };

thread_local RetryScope::Settings* current_scope = nullptr;

RetryScope::Settings& retry_settings() {
  thread_local RetryScope::Settings unscoped;
  return current_scope != nullptr ? *current_scope : unscoped;
}

class Retrier {
 public:
  explicit Retrier(Seconds timeout) : limit_(timeout / 2) {}

  template <typename Call>
  auto operator()(Repeat repeat, const Call& call) {
    const uint64_t interrupts = interrupts_;
    for (bool failed = false;; failed = true) {
      const Clock::time_point began = Clock::now();
      try {
        const Recovery recovery{failed};
        return call();
      } catch (const Error& error) {
        const bool repeats = repeat == Repeat::kAfterAnyIoError
                                 ? error.fault() == Fault::kIo
                                 : dynamic_cast<const TransientError*>(&error) != nullptr;
        if (!repeats || interrupts != interrupts_ || !pause(error, began)) throw;
      }
    }
  }

 private:
  // Ends the run of failures when a repeated call returns.
  struct Recovery {
    bool is_repeated;
    int exceptions = std::uncaught_exceptions();
    ~Recovery() {
      if (is_repeated && std::uncaught_exceptions() == exceptions)
        retry_settings().first_failure.reset();
    }
  };

  // Returns false if the time is up.
  bool pause(const Error& error, Clock::time_point began) {
    constexpr Seconds kLongWait(2);
    RetryScope::Settings& settings = retry_settings();
    const Clock::time_point now = Clock::now();
    const Clock::time_point last = std::exchange(settings.last_failure, now);
    // A call that has only just begun, long after the last failure, starts the time anew.
    if (!settings.first_failure || began - last > kLongWait) settings.first_failure = now;
    const Seconds waited = now - *settings.first_failure;
    const Seconds limit = std::min(limit_, settings.limit);
    if (waited >= limit) return false;
    try {
      if (settings.log && waited > kLongWait) {
        std::exchange(settings.log, {})(
            Level::kWarning,
            fmt::format("{}; trying again for up to {:g} s", error.what(), limit.count()));
      }
      if (settings.poll) settings.poll();
    } catch (...) {
      ++interrupts_;  // The caller's worker threads give up too.
      throw;
    }
    std::this_thread::sleep_for(std::clamp(waited / 8, Seconds(0.001), Seconds(0.25)));
    return true;
  }

  Seconds limit_;
  std::atomic<uint64_t> interrupts_ = 0;
};

// A stale NFS handle stays stale, so each further try opens the file anew.
class RetryingFile : public ReadFile {
 public:
  RetryingFile(std::shared_ptr<Store> store, std::shared_ptr<Retrier> retry, std::string path)
      : store_(std::move(store)),
        retry_(std::move(retry)),
        path_(std::move(path)),
        file_((*retry_)(Repeat::kAfterAnyIoError, [&] { return store_->open(path_); })),
        size_(file_->size()) {}

  int64_t size() const override { return size_; }
  void read(int64_t offset, std::span<std::byte> out) const override {
    bool is_first = true;
    (*retry_)(Repeat::kAfterAnyIoError,
              [&] { (std::exchange(is_first, false) ? file() : reopen())->read(offset, out); });
  }
  std::shared_ptr<const std::byte> view(int64_t offset, int64_t size) const override {
    return file()->view(offset, size);
  }
  void uncache(int64_t end) const override { file()->uncache(end); }

 private:
  std::shared_ptr<ReadFile> file() const {
    const MutexLock lock(mutex_);
    return file_;
  }
  std::shared_ptr<ReadFile> reopen() const {
    std::shared_ptr<ReadFile> fresh = store_->open(path_);
    const MutexLock lock(mutex_);
    if (fresh->size() == size_) file_ = std::move(fresh);  // Otherwise it is another file.
    return file_;
  }

  std::shared_ptr<Store> store_;
  std::shared_ptr<Retrier> retry_;
  std::string path_;
  mutable Mutex mutex_;
  mutable std::shared_ptr<ReadFile> file_ SK_GUARDED_BY(mutex_);
  int64_t size_;
};

class RetryingStore : public Store {
  template <typename Call>
  auto asking(const std::string& path, const Call& call) {
    return is_url(path) ? call() : (*retry_)(Repeat::kAfterAnyIoError, call);
  }
  template <typename Call>
  auto changing(const Call& call) {
    return (*retry_)(Repeat::kIfTransient, call);
  }

 public:
  RetryingStore(std::shared_ptr<Store> store, Seconds timeout)
      : store_(std::move(store)), retry_(std::make_shared<Retrier>(timeout)) {}

  std::unique_ptr<ReadFile> open(const std::string& path) override {
    if (is_url(path)) return store_->open(path);
    return std::make_unique<RetryingFile>(store_, retry_, path);
  }
  std::vector<std::string> list(const std::string& path) override {
    return asking(path, [&] { return store_->list(path); });
  }
  std::optional<FileStatus> status(const std::string& path) override {
    return asking(path, [&] { return store_->status(path); });
  }
  std::string canonical(const std::string& path) override {
    return asking(path, [&] { return store_->canonical(path); });
  }
  std::unique_ptr<Lock> try_lock(const std::string& path, Locking how) override {
    return asking(path, [&] { return store_->try_lock(path, how); });
  }

  std::unique_ptr<WriteFile> create(const std::string& path, int64_t size, FileUse use) override {
    return changing([&] { return store_->create(path, size, use); });
  }
  std::unique_ptr<WriteFile> reopen(const std::string& path, int64_t size) override {
    return changing([&] { return store_->reopen(path, size); });
  }
  bool rename(const std::string& from, const std::string& to, Replace replace) override {
    return changing([&] { return store_->rename(from, to, replace); });
  }
  bool place(const std::string& path, std::string_view text, const PlaceOptions& how) override {
    return is_url(path) ? store_->place(path, text, how) : Store::place(path, text, how);
  }
  void remove(const std::string& path) override {
    changing([&] { store_->remove(path); });
  }
  bool make_folder(const std::string& path) override {
    return changing([&] { return store_->make_folder(path); });
  }
  void remove_folder(const std::string& path) override {
    changing([&] { store_->remove_folder(path); });
  }
  void sync_folder(const std::string& path) override {
    changing([&] { store_->sync_folder(path); });
  }

  bool link(const std::string& from, const std::string& to) override {
    return store_->link(from, to);
  }
  int64_t append(const std::string& path, std::string_view text) override {
    return store_->append(path, text);
  }
  bool is_remote(const std::string& path) override { return store_->is_remote(path); }
  uint64_t access_digest() override { return store_->access_digest(); }

 private:
  std::shared_ptr<Store> store_;
  std::shared_ptr<Retrier> retry_;
};

}  // namespace

std::shared_ptr<Store> retrying_store(std::shared_ptr<Store> store, Seconds timeout) {
  return std::make_shared<RetryingStore>(std::move(store), timeout);
}

void retry_transient(Seconds timeout, const std::function<void()>& call) {
  Retrier{timeout}(Repeat::kIfTransient, call);
}

RetryScope::RetryScope(Seconds limit)
    : own_{std::min(limit, retry_settings().limit), retry_settings().poll},
      outer_(std::exchange(current_scope, &own_)) {}

RetryScope::RetryScope(std::function<void()> poll, Log log)
    : own_{Seconds::max(), std::move(poll), std::move(log)},
      outer_(std::exchange(current_scope, &own_)) {}

RetryScope::~RetryScope() { current_scope = outer_; }

}  // namespace shardkeep
