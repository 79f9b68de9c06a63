#include "node/slot_store.h"

#include <map>

#include "base/error.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

using native::FileName;
using native::Role;

// Where a file's bytes lie in a slot.
struct SlotRange {
  std::shared_ptr<const Memory> memory;
  int64_t start = 0;
  int64_t size = 0;
  bool is_data = false;
};

class MemoryFile : public ReadFile {
 public:
  MemoryFile(SlotRange range, std::atomic<int64_t>& count)
      : range_(std::move(range)), count_(count) {}

  int64_t size() const override { return range_.size; }

  void read(int64_t offset, std::span<std::byte> out) const override {
    std::copy_n(at(offset, std::ssize(out)), out.size(), out.data());
  }

  std::shared_ptr<const std::byte> view(int64_t offset, int64_t size) const override {
    const std::byte* const bytes = at(offset, size);
    range_.memory->prefault_for_reading(range_.start + offset, size);
    return {range_.memory, bytes};
  }

 private:
  const std::byte* at(int64_t offset, int64_t size) const {
    if (offset + size > range_.size) fail(Fault::kDamaged, "a read goes past the end of a slot");
    if (range_.is_data) count_ += size;
    return range_.memory->data() + range_.start + offset;
  }

  SlotRange range_;
  std::atomic<int64_t>& count_;
};

class CountedFile : public ReadFile {
 public:
  CountedFile(std::unique_ptr<ReadFile> file, std::atomic<int64_t>& count)
      : file_(std::move(file)), count_(count) {}

  int64_t size() const override { return file_->size(); }

  void read(int64_t offset, std::span<std::byte> out) const override {
    count_ += std::ssize(out);
    file_->read(offset, out);
  }

  std::shared_ptr<const std::byte> view(int64_t offset, int64_t size) const override {
    auto bytes = file_->view(offset, size);
    if (bytes) count_ += size;
    return bytes;
  }

 private:
  std::unique_ptr<ReadFile> file_;
  std::atomic<int64_t>& count_;
};

// Serves the files of slots, by name, and all others from `storage`, if there is one.
class SlotFiles : public Files {
 public:
  SlotFiles(std::shared_ptr<Store> storage, const std::vector<SlotView>& slots,
            std::shared_ptr<Traffic> traffic)
      : storage_(std::move(storage)), traffic_(std::move(traffic)) {
    for (const SlotView& view : slots) {
      const std::shared_ptr<Slot>& slot = view.slot;
      const SlotHeader& header = view.header;
      const SlotMap map(header);
      const native::Attempt attempt = header.target.attempt;
      std::vector<HeldFile> held;
      if (!passes([&] { held = view.files(); })) continue;
      const std::shared_ptr<const Memory> own(slot, &slot->memory());
      for (size_t i = 0; i < held.size(); ++i) {
        const FileName name{Role::kData, header.rank, attempt, header.files[i].number};
        const HeldFile& file = held[i];
        const auto memory = file.frozen ? decltype(own)(file.frozen, file.memory) : own;
        files_[name.text()] = {memory, file.offset, file.size, true};
      }
      files_[FileName{Role::kMeta, header.rank, attempt}.text()] = {own, map.checksums,
                                                                    map.index - map.checksums};
      files_[FileName{Role::kIndex, 0, attempt}.text()] = {own, map.index, header.index.size};
    }
  }

  std::unique_ptr<ReadFile> open(const std::string& path) override {
    const std::string name = file_name_of(path);
    const auto found = files_.find(name);
    if (found != files_.end()) return std::make_unique<MemoryFile>(found->second, traffic_->memory);
    if (!storage_) fail(Fault::kNotFound, "{} is in no slot", name);
    auto file = storage_->open(path);
    if (FileName::parse(name).value_or(FileName()).role != Role::kData) return file;
    return std::make_unique<CountedFile>(std::move(file), traffic_->storage);
  }

  bool is_remote(const std::string& path) override {
    return storage_ && !files_.contains(file_name_of(path)) && storage_->is_remote(path);
  }

 private:
  std::shared_ptr<Store> storage_;
  std::shared_ptr<Traffic> traffic_;
  std::map<std::string, SlotRange> files_;
};

}  // namespace

std::shared_ptr<Files> files_in(const std::vector<SlotView>& slots, std::shared_ptr<Store> storage,
                                std::shared_ptr<Traffic> traffic) {
  return std::make_shared<SlotFiles>(std::move(storage), slots, std::move(traffic));
}

native::RankRecord record_of(const SlotView& view) {
  const SlotHeader& header = view.header;
  native::RankRecord record{header.rank, header.files, header.values, header.index};
  for (size_t i = 0; i < record.data.size(); ++i)
    record.data[i].digest = checksum(std::as_bytes(view.slot->checksums(header, i)));
  return record;
}

void verify_slot(const SlotView& view, const IoOptions& io, Verified what) {
  const SlotHeader& header = view.header;
  const auto is_valid = [&](const HeldFile& file) {
    if (!file.frozen)
      return what == Verified::kFrozenFiles || has_checksums(file.data(), file.checksums, io);
    return std::ranges::equal(file.checksums, file.frozen->checksums()) &&
           (what == Verified::kSlot || file.frozen->verify(io));
  };
  std::vector<HeldFile> files;
  if (passes([&] { files = view.files(); }) &&
      checksum(view.slot->values(header)) == header.values.digest &&
      checksum(view.slot->index(header)) == header.index.digest &&
      std::ranges::all_of(files, is_valid))
    return;
  view.slot->set_copy_state(view.status.serial, CopyState::kComplete, CopyState::kDamaged);
  fail(Fault::kIo, "its snapshot in memory fails its checksums");
}

}  // namespace shardkeep
