#include "fault_store.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "base/error.h"
#include "store/descriptor.h"

namespace shardkeep::testing {
namespace {

// As `parent_of(path) == folder`, which would copy the path for each name of each listing.
bool is_child(const std::string& path, const std::string& folder) {
  const size_t slash = path.rfind('/');
  return std::max<size_t>(slash, 1) == folder.size() && path.starts_with(folder);
}

}  // namespace

bool changes_storage(std::string_view operation) {
  return operation != "open" && operation != "read" && operation != "list" &&
         operation != "status" && operation != "lock";
}

bool is_full_sweep() { return std::getenv("SHARDKEEP_FULL_SWEEP") != nullptr; }

bool OperationSample::takes(std::string_view operation, const std::string& path) {
  constexpr int kStride = 16;
  const std::string name = file_name_of(path);
  const std::string extension = name.substr(std::min(name.rfind('.'), name.size()));
  const std::scoped_lock lock(mutex_);
  return seen_[std::string(operation) + extension]++ % kStride == 0 || is_full_sweep();
}

class FaultStore::Reader : public ReadFile {
 public:
  Reader(FaultStore& store, std::string path, std::shared_ptr<Node> node)
      : store_(store),
        path_(std::move(path)),
        node_(std::move(node)),
        size_(std::ssize(node_->bytes)) {}
  int64_t size() const override { return size_; }
  void read(int64_t offset, std::span<std::byte> out) const override {
    const auto lock = store_.begin("read", path_);
    if (offset + std::ssize(out) > size_) fail(Fault::kDamaged, "{} is cut off", path_);
    std::memcpy(out.data(), node_->bytes.data() + offset, out.size());
    store_.bytes_read_ += std::ssize(out);
  }

 private:
  FaultStore& store_;
  std::string path_;
  std::shared_ptr<Node> node_;
  int64_t size_;
};

class FaultStore::Writer : public WriteFile {
 public:
  Writer(FaultStore& store, std::string path, std::shared_ptr<Node> node, int64_t size, FileUse use)
      : store_(store), path_(std::move(path)), node_(std::move(node)), size_(size), use_(use) {}

  // In two halves, so that a failure can leave a short write behind.
  void write(int64_t offset, std::span<const std::byte> bytes) override {
    if (use_ == FileUse::kBulk) {
      const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(bytes.data()));
      for (const int64_t number : {address, offset, std::ssize(bytes)}) {
        EXPECT_EQ(number % kIoAlignment, 0) << path_;
      }
    }
    for (const auto half : {bytes.first(bytes.size() / 2), bytes.subspan(bytes.size() / 2)}) {
      const auto lock = store_.begin("write", path_);
      const auto at = static_cast<size_t>(offset);
      node_->bytes.resize(std::max(node_->bytes.size(), at + half.size()));
      std::memcpy(node_->bytes.data() + at, half.data(), half.size());
      offset += std::ssize(half);
    }
  }

  void finish() override {
    const auto lock = store_.begin("sync", path_);
    node_->bytes.resize(static_cast<size_t>(size_));
    node_->synced = node_->bytes;
  }

 private:
  FaultStore& store_;
  std::string path_;
  std::shared_ptr<Node> node_;
  int64_t size_;
  FileUse use_;
};

void FaultStore::set_hook(Hook hook) {
  const std::scoped_lock lock(mutex_);
  hook_ = std::move(hook);
}

std::unique_lock<std::mutex> FaultStore::begin(std::string_view operation,
                                               const std::string& path) const {
  std::unique_lock lock(mutex_);
  const Hook hook = hook_;
  lock.unlock();
  if (hook) hook(operation, path);
  lock.lock();
  if (!changes_storage(operation) && outage_.ahead-- <= 0 && outage_.left-- > 0) {
    ++outage_.failed;
    errno = outage_.code;
    fail_errno(operation, path);
  }
  return lock;
}

void FaultStore::fail_queries(int code, int64_t first, int64_t count) {
  const std::scoped_lock lock(mutex_);
  outage_ = {code, first, count};
}

int64_t FaultStore::failed_queries() const {
  const std::scoped_lock lock(mutex_);
  return outage_.failed;
}

std::shared_ptr<FaultStore> FaultStore::after_power_cut(const std::function<bool()>& lucky) const {
  const std::scoped_lock lock(mutex_);
  Names all = names_;
  all.insert(durable_.begin(), durable_.end());
  auto after = std::make_shared<FaultStore>();
  for (const auto& [path, unused] : all) {
    const Names& chosen = lucky() ? names_ : durable_;
    const auto found = chosen.find(path);
    const std::string parent = parent_of(path);
    if (found == chosen.end() || (parent != "/" && !after->names_.contains(parent))) continue;
    const Node& node = *found->second;
    after->names_[path] = std::make_shared<Node>(Node{node.is_folder, node.synced, node.synced});
  }
  after->durable_ = after->names_;
  return after;
}

std::shared_ptr<FaultStore> FaultStore::copy() const {
  const std::scoped_lock lock(mutex_);
  auto after = std::make_shared<FaultStore>();
  std::map<const Node*, std::shared_ptr<Node>> copies;
  const auto copy_names = [&](const Names& from, Names& to) {
    for (const auto& [path, node] : from) {
      auto& twin = copies[node.get()];
      if (!twin) twin = std::make_shared<Node>(Node{node->is_folder, node->bytes, node->synced});
      to[path] = twin;
    }
  };
  copy_names(names_, after->names_);
  copy_names(durable_, after->durable_);
  return after;
}

std::vector<std::string> FaultStore::paths() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> paths;
  paths.reserve(names_.size());
  for (const auto& [path, node] : names_) paths.push_back(path);
  return paths;
}

int64_t FaultStore::bytes_read() const {
  const std::scoped_lock lock(mutex_);
  return bytes_read_;
}

void FaultStore::require_folder(const std::string& path) const {
  if (path != "/" && !names_.contains(path)) fail(Fault::kNotFound, "{} is not there", path);
}

std::unique_ptr<ReadFile> FaultStore::open(const std::string& path) {
  const auto lock = begin("open", path);
  if (!names_.contains(path)) fail(Fault::kNotFound, "{} is not there", path);
  return std::make_unique<Reader>(*this, path, names_[path]);
}

std::unique_ptr<WriteFile> FaultStore::create(const std::string& path, int64_t size, FileUse use) {
  const auto lock = begin("create", path);
  require_folder(parent_of(path));
  if (names_.contains(path)) fail(Fault::kIo, "{} exists", path);
  return std::make_unique<Writer>(*this, path, names_[path] = std::make_shared<Node>(), size, use);
}

std::unique_ptr<WriteFile> FaultStore::reopen(const std::string& path, int64_t size) {
  const auto lock = begin("reopen", path);
  if (!names_.contains(path)) fail(Fault::kNotFound, "{} is not there", path);
  return std::make_unique<Writer>(*this, path, names_[path], size, FileUse::kBulk);
}

bool FaultStore::rename(const std::string& from, const std::string& to, Replace replace) {
  const auto lock = begin("rename", to);
  if (!names_.contains(from)) fail(Fault::kNotFound, "{} is not there", from);
  if (replace == Replace::kNo && names_.contains(to)) return false;
  require_folder(parent_of(to));
  if (!names_[from]->is_folder) {
    names_[to] = names_.extract(from).mapped();
    return true;
  }
  // A folder's move is taken to be durable at once: it is atomic, which paths alone cannot express.
  for (Names* names : {&names_, &durable_}) {
    for (const auto& [path, node] : Names(*names)) {
      if (path != from && !path.starts_with(from + "/")) continue;
      (*names)[to + path.substr(from.size())] = node;
      names->erase(path);
    }
  }
  return true;
}

int64_t FaultStore::append(const std::string& path, std::string_view text) {
  const auto lock = begin("append", path);
  require_folder(parent_of(path));
  return std::ssize(names_.try_emplace(path, std::make_shared<Node>()).first->second->bytes +=
                    text);
}

bool FaultStore::link(const std::string& from, const std::string& to) {
  const auto lock = begin("link", to);
  require_folder(parent_of(to));
  return names_.contains(from) && names_.emplace(to, names_[from]).second;
}

std::unique_ptr<Lock> FaultStore::try_lock(const std::string& path, Locking how) {
  struct Held : Lock {
    ~Held() override {
      if (holders) *holders -= weight;
    }
    std::shared_ptr<std::atomic<int>> holders;
    int weight = 0;
  };
  const auto lock = begin("lock", path);
  if (!names_.contains(path)) fail(Fault::kNotFound, "{} is not there", path);
  auto held = std::make_unique<Held>();
  if (!has_locks_) return held;
  const auto& holders = names_[path]->holders;
  if (how == Locking::kExclusive ? *holders != 0 : *holders < 0) return nullptr;
  held->holders = holders;
  held->weight = how == Locking::kExclusive ? -1 : 1;
  *holders += held->weight;
  return held;
}

void FaultStore::remove(const std::string& path) {
  const auto lock = begin("remove", path);
  names_.erase(path);
}

bool FaultStore::make_folder(const std::string& path) {
  const auto lock = begin("make_folder", path);
  require_folder(parent_of(path));
  return names_.try_emplace(path, std::make_shared<Node>(Node{true, {}, {}})).second;
}

void FaultStore::remove_folder(const std::string& path) {
  const auto lock = begin("remove_folder", path);
  const auto inside = names_.lower_bound(path + "/");
  const bool is_empty = inside == names_.end() || !inside->first.starts_with(path + "/");
  if (is_empty && names_.contains(path) && names_[path]->is_folder) names_.erase(path);
}

std::string FaultStore::canonical(const std::string& path) {
  const std::string normal = std::filesystem::path(path + "/").lexically_normal();
  return normal.substr(0, std::max<size_t>(normal.size() - 1, 1));
}

void FaultStore::sync_folder(const std::string& path) {
  const auto lock = begin("sync_folder", path);
  require_folder(path);
  std::erase_if(durable_, [&](const auto& name) { return is_child(name.first, path); });
  for (const auto& name : names_) {
    if (is_child(name.first, path)) durable_.insert(name);
  }
}

std::vector<std::string> FaultStore::list(const std::string& path) {
  const auto lock = begin("list", path);
  std::vector<std::string> names;
  for (const auto& [name, node] : names_) {
    if (is_child(name, path)) names.push_back(file_name_of(name));
  }
  std::ranges::reverse(names);  // Nothing may rely on the order.
  return names;
}

std::optional<FileStatus> FaultStore::status(const std::string& path) {
  const auto lock = begin("status", path);
  if (path == "/") return FileStatus{true, false, 0};
  const auto found = names_.find(path);
  if (found == names_.end()) return std::nullopt;
  const Node& node = *found->second;
  return FileStatus{.is_folder = node.is_folder,
                    .size = std::ssize(node.bytes),
                    .inode = reinterpret_cast<uintptr_t>(&node)};
}

}  // namespace shardkeep::testing
