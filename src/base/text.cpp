#include "base/text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <numeric>
#include <vector>

#include "base/error.h"

namespace shardkeep {
namespace {

struct Character {
  size_t length = 0;  // 0 if it is broken.
  unsigned code = 0;
};

Character first_character(std::string_view text) {
  const auto byte = [&](size_t i) { return static_cast<unsigned char>(text[i]); };
  const unsigned lead = byte(0);
  if (lead < 0x80) return {1, lead};
  if (lead < 0xc2 || lead > 0xf4) return {};
  const size_t length = 2U + (lead >= 0xe0 ? 1U : 0U) + (lead >= 0xf0 ? 1U : 0U);
  if (text.size() < length) return {};
  unsigned code = lead & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xc0U) != 0x80) return {};
    code = (code << 6U) | (byte(i) & 0x3fU);
  }
  constexpr std::array<unsigned, 3> kLeast = {0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < kLeast.at(length - 2) || code > 0x10ffff || surrogate) return {};
  return {length, code};
}

bool is_control(unsigned code) { return code < 0x20 || (code >= 0x7f && code < 0xa0); }

// Whether it is unseen, and breaks or reorders a line or tells apart names that look the same.
// The two joiners are not among these, since some scripts are spelled with them.
bool is_unseen(unsigned code) {
  const auto within = [code](unsigned first, unsigned last) {
    return code >= first && code <= last;
  };
  return code == 0x61c || code == 0x200b || code == 0xfeff || within(0x200e, 0x200f) ||
         within(0x2028, 0x202e) || within(0x2060, 0x206f) || within(0xfff9, 0xfffb);
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

// Whether `longer` is `shorter` with whole components put in at one place, as a prefix is.
bool has_extra_components(std::string_view longer, std::string_view shorter) {
  if (shorter.empty() || longer.size() <= shorter.size()) return false;
  const auto separator = [](char c) { return c == '/' || c == '.'; };
  const size_t extra = longer.size() - shorter.size();
  for (size_t at = 0; at < shorter.size(); ++at) {
    if (at > 0 && longer[at - 1] != shorter[at - 1]) return false;
    if ((at == 0 || separator(shorter[at - 1])) && separator(longer[at + extra - 1]) &&
        longer.substr(at + extra) == shorter.substr(at)) {
      return true;
    }
  }
  return false;
}

// Rewrites an integer's digits in another base, with `prefix` after the sign.
std::string rebased(std::string_view text, size_t from, size_t to, std::string_view prefix) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  constexpr size_t kMostDigits = 4300;  // Python's own limit: the time grows with their square.
  const bool is_negative = text.starts_with('-');
  text.remove_prefix(is_negative ? 1 : 0);
  if (from == 16 && text.starts_with("0x")) text.remove_prefix(2);
  if (text.empty() || text.size() > kMostDigits ||
      text.find_first_not_of(kDigits.substr(0, from)) != SIZE_MAX)
    fail(Fault::kInvalid, "{} is no integer, or too long a one", quote(shorten(text, 40)));
  std::vector<size_t> digits = {0};  // The lowest first.
  for (const char letter : text) {
    size_t carry = kDigits.find(letter);
    for (size_t i = 0; i < digits.size() || carry > 0; ++i, carry /= to) {
      if (i == digits.size()) digits.push_back(0);
      carry += digits[i] * from;
      digits[i] = carry % to;
    }
  }
  std::string result = (is_negative ? "-" : "") + std::string(prefix);
  for (size_t i = digits.size(); i-- > 0;) result += kDigits[digits[i]];
  return result;
}

}  // namespace

std::string decimal_to_hex(std::string_view decimal) { return rebased(decimal, 10, 16, "0x"); }
std::string hex_to_decimal(std::string_view hex) { return rebased(hex, 16, 10, ""); }

std::string format_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return fmt::format("{:.{}f} {}", value, value < 10 ? 2 : 1, kUnits.at(unit));
}

int64_t parse_bytes(std::string_view text) {
  double value = -1;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), value);
  std::string unit;
  for (const char c : text.substr(static_cast<size_t>(parsed.ptr - text.data()))) {
    if (c != ' ') unit += static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  if (!unit.empty() && unit != "b") {
    const size_t power = std::string_view("kmgt").find(unit[0]);
    const std::string rest = unit.substr(1);
    const bool known = rest.empty() || rest == "b" || rest == "i" || rest == "ib";
    value = known && power != std::string_view::npos
                ? value * std::pow(rest == "b" ? 1000.0 : 1024.0, static_cast<double>(power + 1))
                : -1;
  }
  if (std::isnan(value) || value < 0 || value > 9e18) {
    fail(Fault::kInvalid, "{} is not a size; write it as 256MiB, 2GB or 4096", quote(text));
  }
  return static_cast<int64_t>(value);
}

std::optional<int64_t> parse_digits(std::string_view text) {
  int64_t value = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end || text[0] == '-') return std::nullopt;
  return value;
}

std::string count_of(int64_t count, std::string_view noun) {
  std::string digits = std::to_string(count);
  for (size_t at = digits.size(); at > 3; at -= 3) digits.insert(at - 3, ",");
  return fmt::format("{} {}{}", digits, noun, count == 1 ? "" : "s");
}

std::string format_ranks(std::span<const int> ranks) {
  constexpr int kMostRanges = 16;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  int ranges = 0;
  for (size_t first = 0; first < ranks.size(); ++ranges) {
    if (ranges == kMostRanges) return fmt::format("{} and {} more", text, ranks.size() - first);
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{}{}", first > 0 ? ", " : "", ranks[first]);
    if (last > first) text += fmt::format("-{}", ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string valid_utf8(std::string text) {
  for (std::string_view rest = text; !rest.empty();) {
    const size_t length = first_character(rest).length;
    if (length == 0) return printable(text);
    rest.remove_prefix(length);
  }
  return text;
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto [length, code] = first_character(text);
    if (length == 0 || is_control(code)) {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
      text.remove_prefix(1);
      continue;
    }
    result += is_unseen(code) ? fmt::format("\\u{:04x}", code) : text.substr(0, length);
    text.remove_prefix(length);
  }
  return result;
}

size_t width_of(std::string_view text) {
  return static_cast<size_t>(
      std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xc0U) != 0x80; }));
}

std::string shorten(std::string_view text, size_t most) {
  if (width_of(text) <= most) return std::string(text);
  size_t end = 0;
  for (size_t width = 0; width + 3 <= most; ++end) width += width_of(text.substr(end, 1));
  return std::string(text.substr(0, end - 1)) + "...";
}

std::string quote(std::string_view name) { return "'" + printable(name) + "'"; }

std::string quote_some(std::span<const std::string> names, size_t most) {
  std::string text;
  for (size_t i = 0; i < std::min(most, names.size()); ++i) {
    text += (i > 0 ? ", " : "") + quote(names[i]);
  }
  if (names.size() > most) text += fmt::format(" and {} more", names.size() - most);
  return text;
}

std::optional<std::string> near_match(std::string_view name,
                                      std::span<const std::string_view> candidates) {
  std::optional<std::string> best;
  size_t best_distance = (name.size() / 4) + 2;
  for (const std::string_view candidate : candidates) {
    if (has_extra_components(name, candidate) || has_extra_components(candidate, name)) {
      return std::string(candidate);
    }
    const auto [shorter, longer] = std::minmax({name.size(), candidate.size()});
    if (longer - shorter >= best_distance) continue;
    const size_t distance = edit_distance(name, candidate);
    if (distance < best_distance && distance < longer) {
      best = candidate;
      best_distance = distance;
    }
  }
  return best;
}

}  // namespace shardkeep
