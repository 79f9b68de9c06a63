// A store in memory that knows what is durable, and that fails or crashes on demand.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>

#include "store/store.h"

namespace shardkeep::testing {

bool changes_storage(std::string_view operation);

// Whether SHARDKEEP_FULL_SWEEP is set, as by `make test-all`. A sweep then puts its fault at every
// operation, and a random test runs all of its rounds.
bool is_full_sweep();

// Chooses the operations that get a sweep's fault: all of them in a full sweep, and otherwise the
// first and every 16th of each kind, such as the renames of ".json" files. Thread-safe.
class OperationSample {
 public:
  bool takes(std::string_view operation, const std::string& path);

 private:
  std::mutex mutex_;
  std::map<std::string, int> seen_;
};

// Paths are absolute, with no "." or "..".
class FaultStore : public Store {
 public:
  // Called before each operation, with its name ("write", "sync", ...). It may throw or block.
  using Hook = std::function<void(std::string_view operation, const std::string& path)>;
  void set_hook(Hook hook);

  // From the `first` query on, `count` of them fail as a system call does that sets `code`. A query
  // is an open, a read, a stat, a listing or a lock.
  void fail_queries(int code, int64_t first, int64_t count);
  // Since then, or since the start.
  int64_t failed_queries() const;

  // What a power cut would leave. A change to a folder that was not synced survives if `lucky`
  // says so, each on its own; bytes that were not synced are lost.
  std::shared_ptr<FaultStore> after_power_cut(const std::function<bool()>& lucky) const;
  // What killing every process would leave.
  std::shared_ptr<FaultStore> copy() const;
  // As a file system does that has none.
  void grant_all_locks() { has_locks_ = false; }

  std::vector<std::string> paths() const;
  std::string& content(const std::string& path) { return names_.at(path)->bytes; }
  int64_t bytes_read() const;

  std::unique_ptr<ReadFile> open(const std::string& path) override;
  std::unique_ptr<WriteFile> create(const std::string& path, int64_t size, FileUse use) override;
  std::unique_ptr<WriteFile> reopen(const std::string& path, int64_t size) override;
  bool rename(const std::string& from, const std::string& to, Replace replace) override;
  int64_t append(const std::string& path, std::string_view text) override;
  bool link(const std::string& from, const std::string& to) override;
  void remove(const std::string& path) override;
  std::unique_ptr<Lock> try_lock(const std::string& path, Locking how) override;
  bool make_folder(const std::string& path) override;
  void remove_folder(const std::string& path) override;
  void sync_folder(const std::string& path) override;
  std::vector<std::string> list(const std::string& path) override;
  std::optional<FileStatus> status(const std::string& path) override;
  std::string canonical(const std::string& path) override;

 private:
  struct Node {
    bool is_folder = false;
    std::string bytes;
    std::string synced;
    std::shared_ptr<std::atomic<int>> holders =
        std::make_shared<std::atomic<int>>();  // -1: exclusive.
  };
  using Names = std::map<std::string, std::shared_ptr<Node>>;
  class Reader;
  class Writer;

  std::unique_lock<std::mutex> begin(std::string_view operation, const std::string& path) const;
  void require_folder(const std::string& path) const;

  mutable std::mutex mutex_;
  Hook hook_;
  struct Outage {
    int code = 0;
    int64_t ahead = 0;
    int64_t left = 0;
    int64_t failed = 0;
  };
  mutable Outage outage_;
  Names names_;
  Names durable_;
  int64_t bytes_read_ = 0;
  bool has_locks_ = true;
};

}  // namespace shardkeep::testing
