// Whole numbers of any size that a pickle spells as text.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shardkeep::pickle {

// The fewest bytes, lowest first, for "-12" or "12L". Nothing if it is no such number.
inline std::optional<std::string> twos_complement_of(std::string_view text) {
  if (text.ends_with('L')) text.remove_suffix(1);
  const int sign = text.starts_with('-') ? -1 : 1;
  if (sign < 0) text.remove_prefix(1);
  if (text.empty() || text.find_first_not_of("0123456789") != std::string_view::npos)
    return std::nullopt;
  // Room for the sign, and for more than the 3.33 bits of each digit.
  std::string bytes((text.size() / 2) + 2, '\0');
  for (const char digit : text) {
    int carry = sign * (digit - '0');
    for (char& byte : bytes) {
      carry += 10 * static_cast<unsigned char>(byte);
      byte = static_cast<char>(carry);
      carry = (carry - static_cast<unsigned char>(byte)) / 256;
    }
  }
  const auto extension_of = [](char byte) {
    return static_cast<signed char>(byte) < 0 ? '\xff' : '\0';
  };
  while (bytes.size() > 1 && bytes.back() == extension_of(bytes[bytes.size() - 2]))
    bytes.pop_back();
  return bytes;
}

}  // namespace shardkeep::pickle
