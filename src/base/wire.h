// A compact encoding for messages between processes of one version. No checkpoint holds it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"

namespace shardkeep {

class WireWriter {
 public:
  void put(int64_t number) {
    auto rest = static_cast<uint64_t>(number);
    for (; rest >= 0x80; rest >>= 7U) bytes_ += static_cast<char>(rest | 0x80U);
    bytes_ += static_cast<char>(rest);
  }
  void put_text(std::string_view text) {
    put(std::ssize(text));
    bytes_ += text;
  }
  template <typename Numbers>
  void put_list(const Numbers& numbers) {
    put(std::ssize(numbers));
    for (const auto number : numbers) put(number);
  }
  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

// The bytes must outlive the reader and the texts that it returns.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  bool done() const { return rest_.empty(); }

  template <typename Number = int64_t>
  Number get() {
    uint64_t number = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<unsigned char>(take(1)[0]);
      number |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) break;
    }
    return static_cast<Number>(number);
  }
  std::string_view get_text() { return take(get<size_t>()); }
  template <typename Numbers>
  Numbers get_list() {
    Numbers numbers;
    for (auto n = get(); n > 0; --n) numbers.push_back(get<typename Numbers::value_type>());
    return numbers;
  }

 private:
  std::string_view take(size_t count) {
    if (count > rest_.size()) {
      fail(Fault::kInvalid, "a message from another rank is cut short; do all run one version?");
    }
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace shardkeep
