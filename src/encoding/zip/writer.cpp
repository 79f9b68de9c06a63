#include "encoding/zip/writer.h"

#include "encoding/zip/records.h"
#include "kernels/checksum.h"

namespace shardkeep::zip {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kVersion = 45;    // That of zip64.
constexpr int64_t kFlags = 0x0808;  // Names are UTF-8, and a CRC comes after its data.
constexpr int64_t kFirstDay = 0x21;
constexpr int64_t kPaddingField = 0x4246;  // "FB", as PyTorch calls it.

}  // namespace

void Writer::put(std::string_view bytes) {
  if (texts_.empty() || texts_.back().offset + std::ssize(texts_.back().bytes) != size_) {
    texts_.push_back({size_, {}});
  }
  texts_.back().bytes += bytes;
  size_ += std::ssize(bytes);
}

void Writer::put_numbers(std::initializer_list<std::pair<int64_t, size_t>> numbers) {
  for (const auto& [value, size] : numbers) put({reinterpret_cast<const char*>(&value), size});
}

void Writer::put_crc(size_t member) {
  crc_fields_.push_back({size_, member});
  put_numbers({{0, 4}});
}

void Writer::begin_member(const std::string& name, int64_t size) {
  if (first_member_ == members_.size()) {
    put(std::string(static_cast<size_t>(round_up(size_, kAlignment) - size_), '\0'));
    archive_start_ = size_;
  }
  const int64_t header = size_ - archive_start_;
  const int64_t wide = size >= kSeeZip64 ? 20 : 0;
  const int64_t unpadded = size_ + kLocalSize + std::ssize(name) + wide + 4;
  const int64_t padding = round_up(unpadded, kAlignment) - unpadded;
  put(kLocalMark);
  put_numbers({{kVersion, 2}, {kFlags, 2}, {0, 4}, {kFirstDay, 2}, {0, 4}, {0, 8}});
  put_numbers({{std::ssize(name), 2}, {wide + 4 + padding, 2}});
  put(name);
  if (wide > 0) put_numbers({{kZip64Field, 2}, {16, 2}, {0, 8}, {0, 8}});
  put_numbers({{kPaddingField, 2}, {padding, 2}});
  put(std::string(static_cast<size_t>(padding), '\0'));
  members_.push_back({name, header, size_, size_ + size});
}

void Writer::end_member() {
  const int64_t size = members_.back().end - members_.back().begin;
  const size_t width = size >= kSeeZip64 ? 8 : 4;
  put(kDescriptorMark);
  put_crc(members_.size() - 1);
  put_numbers({{size, width}, {size, width}});
}

void Writer::add_text(const std::string& name, std::string_view text) {
  begin_member(name, std::ssize(text));
  put(text);
  end_member();
}

void Writer::add_box(const std::string& name, ImageBox box) {
  begin_member(name, box.bytes());
  box.offset = size_;
  size_ += box.bytes();
  if (box.bytes() > 0) image_.boxes.push_back(std::move(box));
  end_member();
}

void Writer::put_entry(size_t member) {
  const Placed& placed = members_[member];
  const int64_t size = placed.end - placed.begin;
  const int64_t wide = (size >= kSeeZip64 ? 16 : 0) + (placed.header >= kSeeZip64 ? 8 : 0);
  put(kEntryMark);
  put_numbers({{kVersion, 2}, {kVersion, 2}, {kFlags, 2}, {0, 4}, {kFirstDay, 2}});
  put_crc(member);
  put_numbers({{std::min(size, kSeeZip64), 4}, {std::min(size, kSeeZip64), 4}});
  put_numbers({{std::ssize(placed.name), 2}, {wide > 0 ? wide + 4 : 0, 2}, {0, 6}, {0, 4}});
  put_numbers({{std::min(placed.header, kSeeZip64), 4}});
  put(placed.name);
  if (wide > 0) put_numbers({{kZip64Field, 2}, {wide, 2}});
  if (size >= kSeeZip64) put_numbers({{size, 8}, {size, 8}});
  if (placed.header >= kSeeZip64) put_numbers({{placed.header, 8}});
}

Writer::Extent Writer::finish_archive() {
  const auto count = static_cast<int64_t>(members_.size() - first_member_);
  const int64_t offset = size_ - archive_start_;
  for (; first_member_ < members_.size(); ++first_member_) put_entry(first_member_);
  const int64_t size = size_ - archive_start_ - offset;
  put(kEnd64Mark);
  put_numbers({{kEnd64Size - 12, 8}, {kVersion, 2}, {kVersion, 2}, {0, 8}});
  put_numbers({{count, 8}, {count, 8}, {size, 8}, {offset, 8}});
  put(kLocatorMark);
  put_numbers({{0, 4}, {offset + size, 8}, {1, 4}});
  put(kEndMark);
  const int64_t few = std::min<int64_t>(count, UINT16_MAX);
  put_numbers({{0, 4}, {few, 2}, {few, 2}, {std::min(size, kSeeZip64), 4}});
  put_numbers({{std::min(offset, kSeeZip64), 4}, {0, 2}});
  return {archive_start_, size_ - archive_start_};
}

Output Writer::output(std::string name, const Sources& sources,
                      const std::vector<Listed>& items) const {
  Fill fill = [this, tensors = stored_fill(image_, sources, items)](int64_t offset,
                                                                    std::span<std::byte> out) {
    tensors(offset, out);
    auto text = std::ranges::upper_bound(
        texts_, offset, {}, [](const Text& t) { return t.offset + std::ssize(t.bytes); });
    for (; text != texts_.end() && text->offset < offset + std::ssize(out); ++text)
      paint(out, offset, text->offset, text->bytes);
  };
  Output output{
      std::move(name), size_, std::move(fill), digest_of(image_, items), {{}, crc_fields_}};
  for (const Text& text : texts_) output.digest = mix(output.digest, checksum(text.bytes));
  for (const Placed& member : members_) output.crcs.ranges.push_back({member.begin, member.end});
  return output;
}

}  // namespace shardkeep::zip
