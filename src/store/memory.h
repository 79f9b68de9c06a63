// Page-aligned memory for slots and buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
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
  Memory(void* data, int64_t size);
  void advise() const;
  void swap(Memory& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(process_, other.process_);
  }

  std::byte* data_ = nullptr;
  int64_t size_ = 0;
  int process_ = 0;
};

}  // namespace shardkeep
