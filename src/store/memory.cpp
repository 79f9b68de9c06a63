#include "store/memory.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

#include <bitset>
#include <system_error>

#include "base/numbers.h"
#include "base/text.h"
#include "store/descriptor.h"
#include "store/store.h"

namespace shardkeep {
namespace {

constexpr int kWritable = PROT_READ | PROT_WRITE;
constexpr int kOwn = MAP_PRIVATE | MAP_ANONYMOUS;

void* map(void* at, int fd, int64_t size, int protection, int flags) {
  void* data = ::mmap(at, static_cast<size_t>(size), protection, flags, fd, 0);
  if (data == MAP_FAILED) {
    const std::string cause = std::generic_category().message(errno);
    fail(Fault::kIo, "cannot allocate {} of memory: {}", format_bytes(size), cause);
  }
  return data;
}

Memory::Usage& usage_so_far() {
  static Memory::Usage usage;
  return usage;
}

}  // namespace

Memory::Memory(void* data, int64_t size, Kind kind)
    : data_(static_cast<std::byte*>(data)), size_(size), process_(::getpid()), kind_(kind) {
  advise();
  Usage& all = usage_so_far();
  all.most_mapped = std::max<int64_t>(all.mapped += size, all.most_mapped);
  if (kind == Kind::kAllocated) all.allocated += size;
}

void Memory::advise() const {
  ::madvise(data_, static_cast<size_t>(size_), MADV_DONTFORK);
  ::madvise(data_, static_cast<size_t>(size_), MADV_HUGEPAGE);
}

Memory::~Memory() {
  usage_so_far().mapped -= size_;
  if (kind_ == Kind::kAllocated) usage_so_far().allocated -= size_;
  // In a forked child, something else may have been mapped at this address.
  if (data_ != nullptr && process_ == ::getpid()) ::munmap(data_, static_cast<size_t>(size_));
}

Memory Memory::allocate(int64_t size) {
  return size == 0 ? Memory()
                   : Memory(map(nullptr, -1, size, kWritable, kOwn), size, Kind::kAllocated);
}

Memory Memory::map_shared(int fd, int64_t size) {
  if (size == 0) return {};
  // Huge pages are mapped as such only at an address that is a multiple of their size.
  const int64_t pages = round_up(size, ::getpagesize());
  auto* const room = static_cast<std::byte*>(map(nullptr, -1, pages + kHugePage, PROT_NONE, kOwn));
  const auto address = reinterpret_cast<intptr_t>(room);
  const int64_t before = round_up(address, kHugePage) - address;
  if (before > 0) ::munmap(room, static_cast<size_t>(before));
  ::munmap(room + before + pages, static_cast<size_t>(kHugePage - before));
  Memory memory(room + before, size, Kind::kShared);
  const auto no_fork = hold_off_forks();  // A mapping keeps the lock of its file alive.
  map(memory.data_, fd, size, kWritable, MAP_SHARED | MAP_FIXED);
  memory.advise();
  return memory;
}

Memory Memory::on_disk(const std::string& folder, int64_t size) {
  struct statfs system{};
  if (::statfs(folder.c_str(), &system) != 0) fail_errno("examine", folder);
  if (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC)
    fail(Fault::kIo, "{} is in memory too", quote(folder));
  std::string path = join_path(folder, ".shardkeep-slot-XXXXXX");
  const Descriptor fd(::mkostemp(path.data(), O_CLOEXEC));
  if (!fd) fail_errno("create a file in", folder);
  ::unlink(path.c_str());
  do {
    errno = ::posix_fallocate(fd.get(), 0, size);
  } while (errno == EINTR);
  if (errno != 0) fail_errno(fmt::format("reserve {} in", format_bytes(size)), folder);
  Memory memory = map_shared(fd.get(), size);
  memory.kind_ = Kind::kOnDisk;
  return memory;
}

const Memory::Usage& Memory::usage() { return usage_so_far(); }

void Memory::prefer_node(int node) const {
  constexpr int kMostNodes = 1024;
  int policy = MPOL_DEFAULT;
  ::syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0);
  if (node < 0 || node >= kMostNodes || policy != MPOL_DEFAULT) return;
  std::bitset<kMostNodes> nodes;
  nodes.set(static_cast<size_t>(node));
  ::syscall(SYS_mbind, data_, size_, MPOL_PREFERRED, &nodes, kMostNodes + 1, 0);
}

bool Memory::make_huge(int64_t offset) const {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1.
  return ::madvise(data_ + offset, kHugePage, kCollapse) == 0;
}

void Memory::prefault_for_reading(int64_t offset, int64_t size) const {
  ::madvise(data_ + offset, static_cast<size_t>(size), kPopulateRead);
}

void Memory::prefault(int64_t offset, int64_t size) const {
#ifdef MADV_POPULATE_WRITE
  if (::madvise(data_ + offset, static_cast<size_t>(size), MADV_POPULATE_WRITE) == 0) return;
#endif
  for (int64_t at = offset; at < offset + size; at += kIoAlignment) data_[at] = std::byte{0};
}

}  // namespace shardkeep
