// Integers of any size, as a pickle stores them.
#pragma once

#include <charconv>
#include <string>
#include <string_view>

namespace shardkeep::pickle {

// Returns the two's complement of "0x1f" or "-0x1f" in the fewest bytes, lowest first.
inline std::string twos_complement_of(std::string_view hex) {
  const bool negative = hex.starts_with('-');
  std::string_view digits = hex.substr(std::min<size_t>(hex.size(), negative ? 3 : 2));
  std::string bytes;
  unsigned carry = negative ? 1 : 0;
  // One byte more than the digits take, for the sign.
  for (size_t left = ((digits.size() + 1) / 2) + 1; left > 0; --left) {
    const std::string_view pair = digits.substr(digits.size() - std::min<size_t>(2, digits.size()));
    digits.remove_suffix(pair.size());
    unsigned byte = 0;
    std::from_chars(pair.data(), pair.data() + pair.size(), byte, 16);
    byte = (negative ? byte ^ 0xFFU : byte) + carry;
    carry = byte >> 8U;
    bytes += static_cast<char>(byte);
  }
  const auto extension_of = [](char byte) {
    return static_cast<signed char>(byte) < 0 ? '\xff' : '\0';
  };
  while (bytes.size() > 1 && bytes.back() == extension_of(bytes[bytes.size() - 2]))
    bytes.pop_back();
  return bytes;
}

}  // namespace shardkeep::pickle
