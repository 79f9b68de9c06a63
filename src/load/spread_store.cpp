#include "load/spread_store.h"

#include "base/numbers.h"
#include "base/text.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

// A reader takes a header a few bytes at a time, and each fetch is a round of all ranks.
constexpr int64_t kCachedPage = 16 * kKiB;

class PageCache {
 public:
  using Page = std::shared_ptr<const std::string>;

  explicit PageCache(int64_t bytes) : most_(static_cast<size_t>(bytes / kCachedPage)) {}

  Page get(const std::string& path, int64_t offset, const std::function<std::string()>& fetch) {
    MutexLock lock(mutex_);
    if (const auto found = pages_.find({path, offset}); found != pages_.end()) return found->second;
    lock.unlock();
    Page page = std::make_shared<const std::string>(fetch());
    lock.lock();
    if (pages_.size() >= most_) pages_.clear();
    return pages_[{path, offset}] = std::move(page);
  }

 private:
  size_t most_;
  Mutex mutex_;
  std::map<std::pair<std::string, int64_t>, Page> pages_ SK_GUARDED_BY(mutex_);
};

void check_unchanged(const std::string& path, int64_t size, int64_t listed) {
  if (size == listed) return;
  fail(Fault::kIo, "{} has changed while it was being loaded; load it again", quote(path));
}

class FileElsewhere : public ReadFile {
 public:
  FileElsewhere(std::shared_ptr<Census> census, std::shared_ptr<PageCache> cache, std::string path,
                int holder, int64_t size)
      : census_(std::move(census)),
        cache_(std::move(cache)),
        path_(std::move(path)),
        holder_(holder),
        size_(size) {}

  int64_t size() const override { return size_; }

  void read(int64_t offset, std::span<std::byte> out) const override {
    if (out.empty()) return;
    if (offset < 0 || std::ssize(out) > size_ - offset)
      fail(Fault::kDamaged, "{} is cut off before byte {}", quote(path_), std::max(offset, size_));
    if (std::ssize(out) >= kCachedPage) return fetch(offset, out);
    while (!out.empty()) {
      const int64_t start = round_down(offset, kCachedPage);
      const PageCache::Page page = cache_->get(path_, start, [&] {
        std::string bytes(static_cast<size_t>(std::min(kCachedPage, size_ - start)), '\0');
        fetch(start, std::as_writable_bytes(std::span(bytes)));
        return bytes;
      });
      const size_t count = page->copy(reinterpret_cast<char*>(out.data()), out.size(),
                                      static_cast<size_t>(offset - start));
      offset += static_cast<int64_t>(count);
      out = out.subspan(count);
    }
  }

 private:
  void fetch(int64_t offset, std::span<std::byte> out) const {
    check_unchanged(path_, census_->peers().fetch(holder_, path_, offset, out), size_);
  }

  std::shared_ptr<Census> census_;
  std::shared_ptr<PageCache> cache_;
  std::string path_;
  int holder_;
  int64_t size_;
};

class SpreadStore : public Store {
 public:
  SpreadStore(std::shared_ptr<Store> own, std::shared_ptr<Census> census, int64_t cache_bytes)
      : own_(std::move(own)),
        census_(std::move(census)),
        cache_(std::make_shared<PageCache>(cache_bytes)) {}

  std::unique_ptr<ReadFile> open(const std::string& path) override {
    const Census::Holders holders = census_->holders(path);
    if (is_among(holders)) {
      auto file = own_->open(census_->own_path(path));
      check_unchanged(path, file->size(), holders.size);
      return file;
    }
    // The askers spread out over the holders.
    const uint64_t turn = checksum(path) + static_cast<uint64_t>(census_->peers().rank());
    return std::make_unique<FileElsewhere>(
        census_, cache_, path, holders.ranks[turn % holders.ranks.size()], holders.size);
  }

  bool is_remote(const std::string& path) override {
    return is_elsewhere(path) || own_->is_remote(census_->own_path(path));
  }

  std::unique_ptr<Lock> try_lock(const std::string& path, Locking how) override {
    return is_elsewhere(path) ? std::make_unique<Lock>()
                              : own_->try_lock(census_->own_path(path), how);
  }

  std::vector<std::string> list(const std::string& path) override { return census_->list(path); }
  std::optional<FileStatus> status(const std::string& path) override {
    return census_->status(path);
  }
  std::string canonical(const std::string& path) override { return census_->canonical(path); }

  std::unique_ptr<WriteFile> create(const std::string& path, int64_t /*size*/,
                                    FileUse /*use*/) override {
    refuse(path);
  }
  bool rename(const std::string& from, const std::string& /*to*/, Replace /*replace*/) override {
    refuse(from);
  }
  bool link(const std::string& /*from*/, const std::string& to) override { refuse(to); }
  void remove(const std::string& path) override { refuse(path); }
  bool make_folder(const std::string& path) override { refuse(path); }
  void remove_folder(const std::string& path) override { refuse(path); }
  void sync_folder(const std::string& path) override { refuse(path); }

 private:
  [[noreturn]] static void refuse(const std::string& path) {
    fail(Fault::kInvalid, "a load cannot change {}", quote(path));
  }

  bool is_among(const Census::Holders& holders) const {
    return std::ranges::binary_search(holders.ranks, census_->peers().rank());
  }

  bool is_elsewhere(const std::string& path) const {
    bool is_here = true;
    passes([&] { is_here = is_among(census_->holders(path)); });
    return !is_here;
  }

  std::shared_ptr<Store> own_;
  std::shared_ptr<Census> census_;
  std::shared_ptr<PageCache> cache_;
};

}  // namespace

std::shared_ptr<Store> spread_store(std::shared_ptr<Store> own, std::shared_ptr<Census> census,
                                    int64_t cache_bytes) {
  return std::make_shared<SpreadStore>(std::move(own), std::move(census), cache_bytes);
}

}  // namespace shardkeep
