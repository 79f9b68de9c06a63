#include "late_store.h"

#include "base/error.h"

namespace shardkeep::testing {
namespace {

class RememberedFile : public ReadFile {
 public:
  explicit RememberedFile(std::shared_ptr<const ReadFile> file) : file_(std::move(file)) {}
  int64_t size() const override { return file_->size(); }
  void read(int64_t offset, std::span<std::byte> out) const override { file_->read(offset, out); }

 private:
  std::shared_ptr<const ReadFile> file_;
};

}  // namespace

// Changes go straight to the server. Locks reach no other machine, as with `nolock`.
class LateFileSystem::Client : public Store {
 public:
  Client(LateFileSystem& all, size_t machine)
      : all_(all), server_(*all.server), machine_(machine) {}

  bool is_remote(const std::string& /*path*/) override { return true; }
  std::string canonical(const std::string& path) override { return server_.canonical(path); }
  void sync_folder(const std::string& path) override { server_.sync_folder(path); }
  std::unique_ptr<Lock> try_lock(const std::string& path, Locking /*how*/) override {
    open(path);
    return std::make_unique<Lock>();
  }

  std::unique_ptr<ReadFile> open(const std::string& path) override {
    const std::scoped_lock lock(all_.mutex_);
    const Memory* const memory = remembered(path);
    if (memory == nullptr) return server_.open(path);
    if (!memory->file) fail(Fault::kNotFound, "{} is not there", path);
    return std::make_unique<RememberedFile>(memory->file);
  }

  std::optional<FileStatus> status(const std::string& path) override {
    const std::scoped_lock lock(all_.mutex_);
    const Memory* const memory = remembered(path);
    return memory != nullptr ? memory->status : server_.status(path);
  }

  std::vector<std::string> list(const std::string& path) override {
    const std::scoped_lock lock(all_.mutex_);
    std::vector<std::string> names = server_.list(path);
    for (const auto& [changed, memory] : all_.caches_[machine_]) {
      if (parent_of(changed) != path || remembered(changed) == nullptr) continue;
      std::erase(names, file_name_of(changed));
      if (memory.status) names.push_back(file_name_of(changed));
    }
    return names;
  }

  std::unique_ptr<WriteFile> create(const std::string& path, int64_t size, FileUse use) override {
    const auto lock = change({path});
    return server_.create(path, size, use);
  }
  std::unique_ptr<WriteFile> reopen(const std::string& path, int64_t size) override {
    open(path);
    return server_.reopen(path, size);
  }
  bool rename(const std::string& from, const std::string& to, Replace replace) override {
    const auto lock = change({from, to});
    return server_.rename(from, to, replace);
  }
  bool link(const std::string& from, const std::string& to) override {
    const auto lock = change({to});
    return server_.link(from, to);
  }
  void remove(const std::string& path) override {
    const auto lock = change({path});
    server_.remove(path);
  }
  bool make_folder(const std::string& path) override {
    const auto lock = change({path});
    return server_.make_folder(path);
  }
  void remove_folder(const std::string& path) override {
    const auto lock = change({path});
    server_.remove_folder(path);
  }

 private:
  const Memory* remembered(const std::string& path) const {
    const auto& cache = all_.caches_[machine_];
    const auto found = cache.find(path);
    if (found == cache.end() || found->second.until < Clock::now()) return nullptr;
    ++all_.stale_answers_;
    return &found->second;
  }

  std::unique_lock<std::mutex> change(std::initializer_list<std::string> paths) {
    std::unique_lock lock(all_.mutex_);
    const auto now = Clock::now();
    for (const std::string& path : paths) {
      Memory before{now + std::chrono::duration_cast<Clock::duration>(all_.delay_),
                    server_.status(path)};
      if (before.status && !before.status->is_folder) before.file = server_.open(path);
      for (auto& cache : all_.caches_) {
        if (Memory& memory = cache[path]; memory.until < now) memory = before;
      }
      all_.caches_[machine_].erase(path);
    }
    return lock;
  }

  LateFileSystem& all_;
  FaultStore& server_;
  size_t machine_;
};

std::shared_ptr<Store> LateFileSystem::mount(int machine) {
  return std::make_shared<Client>(*this, static_cast<size_t>(machine));
}

}  // namespace shardkeep::testing
