#include "encoding/zip/reader.h"

#include <cstring>

#include "base/text.h"
#include "catalog/limits.h"
#include "encoding/zip/records.h"

namespace shardkeep::zip {
namespace {

[[noreturn]] void malformed() { fail(Fault::kDamaged, "its zip directory is malformed"); }

std::string_view slice(std::string_view bytes, int64_t offset, int64_t size) {
  if (offset > std::ssize(bytes) || size > std::ssize(bytes) - offset) malformed();
  return bytes.substr(static_cast<size_t>(offset), static_cast<size_t>(size));
}

int64_t field(std::string_view bytes, int64_t offset, int64_t size) {
  int64_t value = 0;
  std::memcpy(&value, slice(bytes, offset, size).data(), static_cast<size_t>(size));
  if (value < 0) malformed();
  return value;
}

// Offsets count from the start of the archive.
class Archive {
 public:
  Archive(const ReadFile& file, int64_t begin, int64_t end)
      : file_(file), begin_(begin), size_(end - begin) {}

  std::vector<Member> members() const {
    const Directory directory = find_directory();
    if (directory.count > kMostZipMembers || directory.size > kLargestZipDirectory) {
      fail(Fault::kDamaged, "its zip directory is past the limit of {} and {}",
           count_of(kMostZipMembers, "member"), format_bytes(kLargestZipDirectory));
    }
    const std::string bytes = read(directory.offset, directory.size);
    std::string_view rest = bytes;
    std::vector<Member> found;
    while (std::ssize(found) < directory.count)
      found.push_back(take_member(rest, directory.offset));
    return found;
  }

 private:
  struct Directory {
    int64_t count;
    int64_t size;
    int64_t offset;
  };

  std::string read(int64_t offset, int64_t size) const {
    if (offset < 0 || offset > size_ || size > size_ - offset) malformed();
    return read_text(file_, begin_ + offset, size);
  }

  // It is last, but for a comment of up to 64 KiB.
  int64_t find_end_record() const {
    for (const int64_t reach : {kEndSize, kEndSize + UINT16_MAX}) {
      const int64_t start = std::max<int64_t>(0, size_ - reach);
      const std::string tail = read(start, size_ - start);
      for (int64_t at = std::ssize(tail) - kEndSize; at >= 0; --at) {
        if (slice(tail, at, 4) == kEndMark &&
            at + kEndSize + field(tail, at + 20, 2) <= std::ssize(tail)) {
          return start + at;
        }
      }
    }
    fail(Fault::kDamaged,
         "it is cut off after {} bytes, with no zip directory at its end: its save, copy or "
         "download did not finish",
         size_);
  }

  Directory find_directory() const {
    const int64_t at = find_end_record();
    const std::string locator = at >= kLocatorSize ? read(at - kLocatorSize, kLocatorSize) : "";
    if (!locator.starts_with(kLocatorMark)) {
      const std::string record = read(at, kEndSize);
      return {field(record, 10, 2), field(record, 12, 4), field(record, 16, 4)};
    }
    const std::string record = read(field(locator, 8, 8), kEnd64Size);
    if (!record.starts_with(kEnd64Mark)) malformed();
    return {field(record, 32, 8), field(record, 40, 8), field(record, 48, 8)};
  }

  static std::string_view zip64_field(std::string_view extra) {
    while (extra.size() >= 4) {
      const std::string_view content = slice(extra, 4, field(extra, 2, 2));
      if (field(extra, 0, 2) == kZip64Field) return content;
      extra.remove_prefix(4 + content.size());
    }
    malformed();
  }

  Member take_member(std::string_view& rest, int64_t data_end) const {
    if (!rest.starts_with(kEntryMark)) malformed();
    const int64_t name_size = field(rest, 28, 2);
    const int64_t extra_size = field(rest, 30, 2);
    const std::string_view entry =
        slice(rest, 0, kEntrySize + name_size + extra_size + field(rest, 32, 2));
    rest.remove_prefix(entry.size());
    int64_t wide_at = 0;
    const auto wide = [&](int64_t offset) {
      const int64_t narrow = field(entry, offset, 4);
      if (narrow != kSeeZip64) return narrow;
      wide_at += 8;
      return field(zip64_field(slice(entry, kEntrySize + name_size, extra_size)), wide_at - 8, 8);
    };
    Member member{std::string(slice(entry, kEntrySize, name_size))};
    const int64_t unpacked = wide(24);
    member.size = wide(20);
    const int64_t header = wide(42);
    member.crc = static_cast<uint32_t>(field(entry, 16, 4));
    member.is_stored = field(entry, 10, 2) == 0 && field(entry, 8, 2) % 2 == 0;
    if (member.is_stored && unpacked != member.size) malformed();

    // The padding that aligns the data shows only in the local header.
    const std::string local = read(header, kLocalSize + name_size);
    if (!local.starts_with(kLocalMark) || field(local, 26, 2) != name_size ||
        !local.ends_with(member.name)) {
      fail(Fault::kDamaged, "the header of its member {} is not where the directory says",
           quote(member.name));
    }
    const int64_t data = header + std::ssize(local) + field(local, 28, 2);
    if (member.size > data_end - data) malformed();
    member.offset = begin_ + data;
    return member;
  }

  const ReadFile& file_;
  int64_t begin_;
  int64_t size_;
};

}  // namespace

std::vector<Member> read_members(const ReadFile& file, int64_t begin, int64_t end) {
  return Archive(file, begin, end).members();
}

}  // namespace shardkeep::zip
