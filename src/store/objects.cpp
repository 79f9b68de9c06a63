// The store for URLs: files and folders, made of a client's objects.
#include <algorithm>
#include <cstring>

#include "base/mutex.h"
#include "base/numbers.h"
#include "base/text.h"
#include "store/relocate.h"
#include "store/upload.h"
#include "store/url.h"

namespace shardkeep {
namespace {

[[noreturn]] void fail_absent(std::string_view action, const std::string& url) {
  fail(Fault::kNotFound, "cannot {} {}: there is no such object", action, quote(url));
}

// Opening reads the object's start, so a small file takes one request and is read at one instant.
class ObjectReadFile : public ReadFile {
 public:
  ObjectReadFile(std::shared_ptr<Client> client, std::string url)
      : client_(std::move(client)), url_(std::move(url)), cached_(kLeastRead) {
    const auto got = client_->get(url_, 0, cached_);
    if (!got) fail_absent("open", url_);
    opened_ = *got;
    cached_.resize(static_cast<size_t>(std::min(kLeastRead, opened_.size)));
  }

  int64_t size() const override { return opened_.size; }

  void read(int64_t offset, std::span<std::byte> out) const override {
    if (out.empty()) return;
    const int64_t end = offset + std::ssize(out);
    if (end > size()) fail(Fault::kDamaged, "{} is cut off before byte {}", quote(url_), end);
    if (std::ssize(out) > kLeastRead) return fetch(offset, out);
    // Parsers read headers a few bytes at a time.
    const MutexLock lock(mutex_);
    if (offset < cached_at_ || end > cached_at_ + std::ssize(cached_)) {
      std::vector<std::byte> bytes(static_cast<size_t>(std::min(kLeastRead, size() - offset)));
      fetch(offset, bytes);
      cached_ = std::move(bytes);
      cached_at_ = offset;
    }
    std::memcpy(out.data(), cached_.data() + (offset - cached_at_), out.size());
  }

 private:
  static constexpr int64_t kLeastRead = 32 * kKiB;

  // A change is not reported as damage, because a restore would then quarantine the step.
  void fetch(int64_t offset, std::span<std::byte> out) const {
    const auto got = client_->get(url_, offset, out);
    if (!got || got->size != opened_.size || got->version != opened_.version) {
      fail(Fault::kIo, "{} was {} while it was being read", quote(url_),
           got ? "replaced" : "deleted");
    }
  }

  std::shared_ptr<Client> client_;
  std::string url_;
  Client::Got opened_;
  mutable Mutex mutex_;
  mutable std::vector<std::byte> cached_ SK_GUARDED_BY(mutex_);
  mutable int64_t cached_at_ SK_GUARDED_BY(mutex_) = 0;
};

class ObjectStore : public Store {
 public:
  explicit ObjectStore(std::shared_ptr<Client> client) : client_(std::move(client)) {}

  std::unique_ptr<ReadFile> open(const std::string& path) override {
    return std::make_unique<ObjectReadFile>(client_, normal_url(path));
  }

  bool is_remote(const std::string& /*path*/) override { return true; }

  std::unique_ptr<WriteFile> create(const std::string& path, int64_t size, FileUse use) override {
    return create_object(client_, normal_url(path), size, use);
  }

  bool rename(const std::string& from, const std::string& to, Replace replace) override {
    const std::string source = normal_url(from);
    const std::string target = normal_url(to);
    if (replace == Replace::kNo && status(target)) return false;
    const bool moved = client_->has_folders(source) ? client_->move(source, target)
                                                    : relocate(client_, source, target);
    if (!moved) fail_absent("rename", source);
    return true;
  }

  // The temporary file stands for an unfinished upload to `path`, which removing it aborts.
  bool place(const std::string& path, std::string_view text, const PlaceOptions& how) override {
    const std::string url = normal_url(path);
    if (!client_->has_parts(url)) return Store::place(url, text, how);
    const auto bytes = std::as_bytes(std::span(text));
    // Some servers ignore the condition of a write.
    if (how.replace == Replace::kNo && client_->size_of(url)) return false;
    if (!how.last_check) return client_->put(url, bytes, how.replace) || has_text(url, text);
    NotedUpload upload(client_, url, normal_url(how.temporary), 1);
    upload.put(0, bytes);
    how.last_check();
    const Client::Completion completion = upload.complete(how.replace);
    if (completion == Client::Completion::kDone || has_text(url, text)) return true;
    if (completion == Client::Completion::kGone) upload.fail_aborted();
    return false;
  }

  bool link(const std::string& /*from*/, const std::string& /*to*/) override { return false; }

  void remove(const std::string& path) override {
    const std::string url = normal_url(path);
    abort_noted_upload(*client_, url);
    client_->remove(url);
  }

  std::unique_ptr<Lock> try_lock(const std::string& path, Locking /*how*/) override {
    const std::string url = normal_url(path);
    if (!client_->size_of(url) && !client_->size_of(url + std::string(kNoteEnding))) {
      fail_absent("open", url);
    }
    return std::make_unique<Lock>();
  }

  bool make_folder(const std::string& path) override {
    const std::string url = normal_url(path);
    if (client_->is_folder(url)) return false;
    if (client_->has_folders(url)) client_->make_folder(url);
    return true;
  }

  void remove_folder(const std::string& path) override {
    const std::string url = normal_url(path);
    if (client_->has_folders(url) && client_->list(url).empty()) client_->remove_folder(url);
  }

  void sync_folder(const std::string& /*path*/) override {}

  std::vector<std::string> list(const std::string& path) override {
    std::vector<std::string> names = client_->list(normal_url(path));
    for (std::string& name : names) {
      if (name.ends_with(kNoteEnding)) name.resize(name.size() - kNoteEnding.size());
    }
    // A key may have these between its slashes, but they are not names of files.
    std::erase_if(names,
                  [](const auto& name) { return name.empty() || name == "." || name == ".."; });
    std::ranges::sort(names);
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return names;
  }

  std::optional<FileStatus> status(const std::string& path) override {
    const std::string url = normal_url(path);
    if (const auto size = client_->size_of(url)) return FileStatus{false, false, *size};
    return client_->is_folder(url) ? std::optional(FileStatus{true}) : std::nullopt;
  }

  std::string canonical(const std::string& path) override { return normal_url(path); }

  uint64_t access_digest() override { return client_->access_digest(); }

 private:
  // A write whose answer was lost is repeated, and then finds its own object in the way.
  bool has_text(const std::string& url, std::string_view text) {
    return client_->size_of(url) == std::ssize(text) && read_text(*this, url) == text;
  }

  std::shared_ptr<Client> client_;
};

}  // namespace

std::shared_ptr<Store> object_store(std::shared_ptr<Client> client) {
  return std::make_shared<ObjectStore>(std::move(client));
}

}  // namespace shardkeep
