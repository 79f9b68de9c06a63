// Page-aligned memory for slots and buffers.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

namespace shardkeep {

// Owns a mapping. Children made by fork, such as data loaders, do not inherit it.
class Memory {
 public:
  Memory() = default;
  Memory(Memory&& other) noexcept { swap(other); }
  Memory& operator=(Memory&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Memory();

  // Allocates private memory, which is faulted in as it is used.
  static Memory allocate(int64_t size);
  // Maps the first `size` bytes of an open file.
  static Memory map_shared(int fd, int64_t size);

  // Maps a file with no name in `folder`, whose pages the kernel can write out and drop. Fails if
  // that is no disk, or lacks the room.
  static Memory on_disk(const std::string& folder, int64_t size);
  bool is_on_disk() const { return kind_ == Kind::kOnDisk; }

  // In bytes, over all such mappings of this process.
  struct Usage {
    std::atomic<int64_t> mapped, most_mapped, allocated;
  };
  static const Usage& usage();

  // Has the pages that are yet to be allocated lie on a NUMA node, as far as that has room. It does
  // nothing for a negative number, nor if the program has a policy of its own.
  void prefer_node(int node) const;

  // Joins the pages from `offset`, a multiple of kHugePage, into one huge page, whatever options
  // the tmpfs was mounted with. At least one of them must exist. Returns whether the kernel could.
  bool make_huge(int64_t offset) const;
  static constexpr int64_t kHugePage = int64_t{2} << 20U;

  // Faults in a range now, so that a later copy does not have to.
  void prefault(int64_t offset, int64_t size) const;
  // The same for a range that is only to be read, and keeps what it holds.
  void prefault_for_reading(int64_t offset, int64_t size) const;

  std::byte* data() const { return data_; }
  int64_t size() const { return size_; }
  std::span<std::byte> span(int64_t offset, int64_t size) const {
    return {data_ + offset, static_cast<size_t>(size)};
  }

 private:
  enum class Kind : uint8_t { kAllocated, kShared, kOnDisk };
  Memory(void* data, int64_t size, Kind kind);
  void advise() const;
  void swap(Memory& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(process_, other.process_);
    std::swap(kind_, other.kind_);
  }

  std::byte* data_ = nullptr;
  int64_t size_ = 0;
  int process_ = 0;
  Kind kind_ = Kind::kShared;
};

}  // namespace shardkeep
