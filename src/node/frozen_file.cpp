#include "node/frozen_file.h"

#include "base/text.h"
#include "kernels/checksum.h"
#include "plan/index.h"

namespace shardkeep {
namespace {

constexpr std::string_view kFrozenPrefix = "frozen-";

std::string frozen_name(uint64_t id) { return fmt::format("{}{}", kFrozenPrefix, id); }

uint64_t new_frozen_id() { return native::Attempt::first().job + 1; }

}  // namespace

bool is_held_apart(const native::DataRecord& file) {
  return file.number >= kFirstFrozenFile && file.size >= kMiB;
}

bool has_checksums(std::span<const std::byte> data, std::span<const uint64_t> checksums,
                   const IoOptions& io) {
  constexpr int64_t kBlocksInTask = 64;
  std::atomic<bool> is_valid = true;
  run_tasks(io, ceil_div(std::ssize(checksums), kBlocksInTask), io.threads, [&](int64_t task, int) {
    const int64_t end = std::min((task + 1) * kBlocksInTask, std::ssize(checksums));
    for (int64_t block = task * kBlocksInTask; is_valid && block < end; ++block) {
      const int64_t size = std::min(kBlockSize, std::ssize(data) - (block * kBlockSize));
      if (kernels().checksum_in_sequence(data.data() + (block * kBlockSize), size) !=
          checksums[static_cast<size_t>(block)])
        is_valid = false;
      io.advance(size);
    }
  });
  return is_valid;
}

// At the start of the file. All zeros is an empty one.
struct FrozenFile::Control {
  std::atomic<int64_t> size;
  std::atomic<bool> is_valid;
  std::atomic<bool> is_finite;
};

FrozenFile::FrozenFile(uint64_t id, std::unique_ptr<SharedFile> file)
    : id_(id), file_(std::move(file)), memory_(file_->map()) {}

int64_t FrozenFile::size_for(int64_t size) {
  const int64_t checksums = ceil_div(size, kBlockSize) * int64_t{sizeof(uint64_t)};
  return kDataOffset + round_up(size, kBlockSize) + round_up(checksums, kBlockSize);
}

FrozenFile::Control& FrozenFile::control() const {
  return *reinterpret_cast<Control*>(memory_.data());
}

bool FrozenFile::suits(int64_t size) const {
  const int64_t needed = size_for(size);
  return memory_.size() >= needed && memory_.size() <= needed + (needed / 16) &&
         (!file_ || !file_->is_removed());
}

void FrozenFile::begin(int64_t size) {
  control().is_valid = false;
  control().is_finite = false;
  control().size = size;
}

void FrozenFile::complete() { control().is_valid = true; }

bool FrozenFile::holds(int64_t size) const {
  return memory_.size() >= size_for(size) && control().is_valid && control().size == size;
}

std::span<std::byte> FrozenFile::data() const { return memory_.span(kDataOffset, control().size); }

std::span<uint64_t> FrozenFile::checksums() const {
  const int64_t blocks = ceil_div(control().size, kBlockSize);
  return {reinterpret_cast<uint64_t*>(data().data() + (blocks * kBlockSize)),
          static_cast<size_t>(blocks)};
}

std::span<std::byte> FrozenFile::content() const {
  return {data().data(), std::to_address(std::as_writable_bytes(checksums()).end())};
}

bool FrozenFile::verify(const IoOptions& io) {
  if (has_checksums(data(), checksums(), io)) return true;
  control().is_valid = false;
  return false;
}

bool FrozenFile::is_finite() const { return control().is_finite; }

void FrozenFile::set_finite() { control().is_finite = true; }

std::shared_ptr<FrozenFile> FrozenFiles::create(int64_t size, const Backing& backing) {
  const uint64_t id = new_frozen_id();
  auto file = std::make_shared<FrozenFile>(id, folder_->create(frozen_name(id), size, backing));
  const MutexLock lock(mutex_);
  return files_[id] = std::move(file);
}

std::shared_ptr<FrozenFile> FrozenFiles::add(Memory memory) {
  const uint64_t id = new_frozen_id();
  const MutexLock lock(mutex_);
  return files_[id] = std::make_shared<FrozenFile>(id, std::move(memory));
}

std::shared_ptr<FrozenFile> FrozenFiles::find(uint64_t id) {
  const MutexLock lock(mutex_);
  if (const auto known = files_.find(id); known != files_.end()) return known->second;
  auto file = folder_ ? folder_->open_file(frozen_name(id)) : nullptr;
  if (!file) return nullptr;
  auto frozen = std::make_shared<FrozenFile>(id, std::move(file));
  return files_[id] = std::move(frozen);
}

void FrozenFiles::remove(const FrozenFile& frozen) {
  if (frozen.file() != nullptr) {
    folder_->remove(frozen.file()->name());
    frozen.file()->disown();
  }
  const MutexLock lock(mutex_);
  files_.erase(frozen.id());
}

void FrozenFiles::sweep(const std::vector<std::string>& names,
                        const std::function<std::set<uint64_t>()>& in_use) {
  for (const std::string_view name : names) {
    if (!name.starts_with(kFrozenPrefix)) continue;
    if (const auto id = parse_digits(name.substr(kFrozenPrefix.size())))
      find(static_cast<uint64_t>(*id));
  }
  const MutexLock lock(mutex_);
  std::erase_if(files_, [&](const auto& known) {
    const SharedFile& file = *known.second->file();
    // Only an owner makes a slot refer to a file.
    if (!file.if_unowned() || in_use().contains(known.first)) return false;
    return file.if_unowned([&] { folder_->remove(file.name()); });
  });
}

}  // namespace shardkeep
