// The client of an object store that lives in memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <set>

#include "base/error.h"
#include "base/mutex.h"
#include "store/client.h"

namespace shardkeep::testing {

// It acts as S3 does, or with `has_folders` as HDFS does.
class FakeClient : public Client {
 public:
  explicit FakeClient(bool has_folders) : has_folders_(has_folders) {}

  std::atomic<bool> is_down = false;  // Every request then fails.

  std::optional<Got> get(const std::string& url, int64_t offset,
                         std::span<std::byte> out) override {
    const auto bytes = find(url);
    if (!bytes) return std::nullopt;
    bytes->copy(reinterpret_cast<char*>(out.data()), out.size(), static_cast<size_t>(offset));
    return Got{std::ssize(*bytes), std::to_string(std::hash<std::string>()(*bytes))};
  }
  std::optional<int64_t> size_of(const std::string& url) override {
    const auto bytes = find(url);
    return bytes ? std::optional(std::ssize(*bytes)) : std::nullopt;
  }
  bool is_folder(const std::string& url) override { return !below(url).empty(); }
  std::vector<std::string> list(const std::string& url) override {
    std::set<std::string> names;
    for (const std::string& key : below(url)) names.insert(key.substr(0, key.find('/')));
    names.erase("");
    return {names.begin(), names.end()};
  }
  bool put(const std::string& url, std::span<const std::byte> bytes, Replace replace) override {
    return put_text(url, {reinterpret_cast<const char*>(bytes.data()), bytes.size()}, replace);
  }
  bool copy(const std::string& from, const std::string& to) override {
    const auto bytes = find(from);
    return bytes && put_text(to, *bytes, Replace::kYes);
  }
  void remove(const std::string& url) override {
    const MutexLock lock(mutex_);
    answer(url);
    objects_.erase(url);
  }

  // A folder is an empty object whose key ends in a slash.
  bool has_folders(const std::string& /*url*/) override { return has_folders_; }
  void make_folder(const std::string& url) override { put_text(url + "/", "", Replace::kYes); }
  void remove_folder(const std::string& url) override { remove(url + "/"); }
  bool move(const std::string& from, const std::string& to) override {
    std::vector<std::string> endings = {""};
    for (const std::string& key : below(from)) endings.push_back("/" + key);
    bool moved = false;
    for (const std::string& ending : endings) {
      moved = copy(from + ending, to + ending) || moved;
      remove(from + ending);
    }
    return moved;
  }

  bool has_parts(const std::string& /*url*/) override { return !has_folders_; }
  std::string begin_upload(const std::string& url) override {
    const MutexLock lock(mutex_);
    answer(url);
    return uploads_.try_emplace(std::to_string(++upload_count_)).first->first;
  }
  std::optional<std::string> put_part(const Upload& upload, int number,
                                      std::span<const std::byte> bytes) override {
    const MutexLock lock(mutex_);
    answer(upload.url);
    if (!uploads_.contains(upload.id)) return std::nullopt;
    std::string tag = std::to_string(number);
    uploads_[upload.id][tag].assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    return tag;
  }
  std::optional<std::string> copy_part(const Upload& upload, int number, const std::string& from,
                                       int64_t offset, int64_t size) override {
    std::vector<std::byte> bytes(static_cast<size_t>(size));
    return get(from, offset, bytes) ? put_part(upload, number, bytes) : std::nullopt;
  }
  Completion complete(const Upload& upload, const std::vector<std::string>& tags,
                      Replace replace) override {
    const MutexLock lock(mutex_);
    answer(upload.url);
    if (!uploads_.contains(upload.id)) return Completion::kGone;
    if (replace == Replace::kNo && objects_.contains(upload.url)) return Completion::kTaken;
    std::string bytes;
    for (const std::string& tag : tags) bytes += uploads_[upload.id].at(tag);
    objects_[upload.url] = std::make_shared<std::string>(std::move(bytes));
    uploads_.erase(upload.id);
    return Completion::kDone;
  }
  void abort(const Upload& upload) override {
    const MutexLock lock(mutex_);
    answer(upload.url);
    uploads_.erase(upload.id);
  }

  uint64_t access_digest() override { return 1; }

 private:
  void answer(const std::string& url) const {
    if (is_down) fail(Fault::kIo, "no answer for {}", url);
  }
  std::shared_ptr<const std::string> find(const std::string& url) {
    const MutexLock lock(mutex_);
    answer(url);
    return objects_.contains(url) ? objects_[url] : nullptr;
  }
  bool put_text(const std::string& url, std::string text, Replace replace) {
    const MutexLock lock(mutex_);
    answer(url);
    if (replace == Replace::kNo && objects_.contains(url)) return false;
    objects_[url] = std::make_shared<std::string>(std::move(text));
    return true;
  }
  // The rest of each key that starts with "<url>/".
  std::vector<std::string> below(const std::string& url) {
    const MutexLock lock(mutex_);
    answer(url);
    std::vector<std::string> rests;
    for (const auto& [key, bytes] : objects_) {
      if (key.starts_with(url + "/")) rests.push_back(key.substr(url.size() + 1));
    }
    return rests;
  }

  bool has_folders_;
  Mutex mutex_;
  std::map<std::string, std::shared_ptr<const std::string>> objects_ SK_GUARDED_BY(mutex_);
  // The parts of each upload, by their tags.
  std::map<std::string, std::map<std::string, std::string>> uploads_ SK_GUARDED_BY(mutex_);
  int upload_count_ SK_GUARDED_BY(mutex_) = 0;
};

}  // namespace shardkeep::testing
