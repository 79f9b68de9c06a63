// Buffered input for the pickle reader.
#pragma once

#include <cstring>

#include "base/text.h"
#include "catalog/limits.h"
#include "store/store.h"

namespace shardkeep::pickle {

// A range of a file, read through a window.
class Input {
 public:
  Input(const ReadFile& file, int64_t begin, int64_t end) : file_(file), at_(begin), end_(end) {}

  int64_t position() const { return at_; }

  // The result is valid until the next call.
  std::string_view take(int64_t count) {
    if (count > std::ssize(ahead_)) refill(count);
    const std::string_view taken = ahead_.substr(0, static_cast<size_t>(count));
    ahead_.remove_prefix(taken.size());
    at_ += count;
    taken_ += count;
    if (taken_ > kLargestPickle) {
      fail(Fault::kDamaged, "its pickle is larger than the limit of {}",
           format_bytes(kLargestPickle));
    }
    return taken;
  }

  void skip(int64_t count) {
    need(count);
    ahead_.remove_prefix(std::min(ahead_.size(), static_cast<size_t>(count)));
    at_ += count;
  }

  // Little-endian. One of 8 bytes may come out negative.
  int64_t number(int64_t bytes) {
    int64_t value = 0;
    std::memcpy(&value, take(bytes).data(), static_cast<size_t>(bytes));
    return value;
  }

  std::string line() {
    std::string text;
    for (char c = take(1)[0]; c != '\n'; c = take(1)[0]) {
      text += c;
      if (std::ssize(text) > kLongestName) fail(Fault::kDamaged, "its pickle has too long a name");
    }
    return text;
  }

 private:
  void need(int64_t count) const {
    if (count < 0 || count > end_ - at_) fail(Fault::kDamaged, "its pickle is cut off");
  }

  void refill(int64_t count) {
    need(count);
    window_size_ = std::min(window_size_ * 2, 256 * kKiB);
    window_ = read_text(file_, at_, std::min(std::max(count, window_size_), end_ - at_));
    ahead_ = window_;
  }

  const ReadFile& file_;
  int64_t at_;
  int64_t end_;
  int64_t taken_ = 0;
  int64_t window_size_ = 4 * kKiB;
  std::string window_;
  std::string_view ahead_;
};

}  // namespace shardkeep::pickle
