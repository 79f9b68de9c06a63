// The store that sends URLs to an object store, and other paths to the file system.
#include "base/error.h"
#include "base/text.h"
#include "store/client.h"
#include "store/url.h"

namespace shardkeep {
namespace {

class RoutingStore : public Store {
 public:
  explicit RoutingStore(std::shared_ptr<Store> remote) : remote_(std::move(remote)) {}

  std::unique_ptr<ReadFile> open(const std::string& path) override { return at(path).open(path); }
  bool is_remote(const std::string& path) override { return at(path).is_remote(path); }
  std::unique_ptr<WriteFile> create(const std::string& path, int64_t size, FileUse use) override {
    return at(path).create(path, size, use);
  }
  std::unique_ptr<WriteFile> reopen(const std::string& path, int64_t size) override {
    return at(path).reopen(path, size);
  }
  bool rename(const std::string& from, const std::string& to, Replace replace) override {
    if (url_root(from) != url_root(to)) {
      fail(Fault::kInvalid, "cannot rename {} to {}, in another store", quote(from), quote(to));
    }
    return at(from).rename(from, to, replace);
  }
  bool place(const std::string& path, std::string_view text, const PlaceOptions& how) override {
    return at(path).place(path, text, how);
  }
  int64_t append(const std::string& path, std::string_view text) override {
    return at(path).append(path, text);
  }
  bool link(const std::string& from, const std::string& to) override {
    return url_root(from) == url_root(to) && at(from).link(from, to);
  }
  void remove(const std::string& path) override { at(path).remove(path); }
  std::unique_ptr<Lock> try_lock(const std::string& path, Locking how) override {
    return at(path).try_lock(path, how);
  }
  bool make_folder(const std::string& path) override { return at(path).make_folder(path); }
  void remove_folder(const std::string& path) override { at(path).remove_folder(path); }
  void sync_folder(const std::string& path) override { at(path).sync_folder(path); }
  std::vector<std::string> list(const std::string& path) override { return at(path).list(path); }
  std::optional<FileStatus> status(const std::string& path) override {
    return at(path).status(path);
  }
  std::string canonical(const std::string& path) override { return at(path).canonical(path); }
  uint64_t access_digest() override { return remote_ ? remote_->access_digest() : 0; }

 private:
  Store& at(const std::string& path) const {
    if (!is_url(path)) return *local_;
    if (remote_) return *remote_;
    fail(Fault::kIo, "{} is reached only by a command that is given the URL of its run",
         quote(normal_url(path)));
  }

  std::shared_ptr<Store> local_ = posix_store();
  std::shared_ptr<Store> remote_;
};

}  // namespace

std::shared_ptr<Store> routing_store(std::shared_ptr<Client> client) {
  return std::make_shared<RoutingStore>(client ? object_store(std::move(client)) : nullptr);
}

}  // namespace shardkeep
