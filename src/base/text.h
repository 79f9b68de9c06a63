// Sizes, ranks and names as they appear in messages, and as people type them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardkeep {

// "512 B", "1.39 GiB".
std::string format_bytes(int64_t bytes);

// Reads "256MiB", "1.5 GB", "64m" or "4096". K, M, G and T alone are powers of 1024.
int64_t parse_bytes(std::string_view text);

// Returns nothing unless `text` consists of decimal digits alone.
std::optional<int64_t> parse_digits(std::string_view text);

// An integer of any size, from decimal to Python's hex() and back: "-255" and "-0xff".
std::string decimal_to_hex(std::string_view decimal);
std::string hex_to_decimal(std::string_view hex);

// "1 tensor", "20,000 tensors".
std::string count_of(int64_t count, std::string_view noun);

// "rank 3", "ranks 0-2, 7". The ranks are ascending.
std::string format_ranks(std::span<const int> ranks);

// Escapes control characters, marks of direction and broken UTF-8, so that a terminal shows the
// text and does not act on it.
std::string printable(std::string_view text);

// Returns `text` unchanged if it is valid UTF-8, and `printable(text)` otherwise.
std::string valid_utf8(std::string text);

// At most `most` characters of UTF-8 text, with "..." at the end if there were more.
std::string shorten(std::string_view text, size_t most);

// The number of characters in UTF-8 text.
size_t width_of(std::string_view text);

// A name in quotes, printable.
std::string quote(std::string_view name);

// "'a', 'b' and 3 more".
std::string quote_some(std::span<const std::string> names, size_t most = 8);

// The candidate that `name` was most likely meant to be, if any is close.
std::optional<std::string> near_match(std::string_view name,
                                      std::span<const std::string_view> candidates);

}  // namespace shardkeep
