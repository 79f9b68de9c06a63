#include "native/names.h"

#include <fmt/compile.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <random>

#include "base/text.h"
#include "store/store.h"

namespace shardkeep::native {
namespace {

// By Role.
constexpr std::array<std::string_view, 7> kEndings = {"safetensors", "meta", "json",  "draft",
                                                      "receipt",     "void", "failed"};

template <typename Number>
Number leading_number(std::string_view text, int base) {
  Number number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number, base);
  return number;
}

// What follows the first `mark`; empty if there is none.
std::string_view after(std::string_view text, char mark) {
  const size_t at = text.find(mark);
  return at == std::string_view::npos ? std::string_view() : text.substr(at + 1);
}

}  // namespace

Attempt Attempt::first() {
  std::random_device random;
  return {(uint64_t{random()} << 16U) ^ random(), 0};
}

// The parsers read leniently, and then accept only what would be written in just that way.
std::optional<Attempt> Attempt::parse(std::string_view text) {
  const Attempt attempt{leading_number<uint64_t>(text, 16),
                        leading_number<uint32_t>(after(text, '-'), 10)};
  return attempt.text() == text ? std::optional(attempt) : std::nullopt;
}

std::string Attempt::text() const { return fmt::format(FMT_COMPILE("{:012x}-{}"), job, serial); }

std::optional<FileName> FileName::parse(std::string_view text) {
  const std::string_view rest = after(text, '.');
  const auto attempt = Attempt::parse(rest.substr(0, rest.find('.')));
  const auto* ending = std::ranges::find(kEndings, text.substr(text.rfind('.') + 1));
  if (!attempt || ending == kEndings.end()) return std::nullopt;
  const auto role = static_cast<Role>(ending - kEndings.begin());
  const FileName name{role, role == Role::kIndex ? 0 : leading_number<int>(after(text, '-'), 10),
                      *attempt, leading_number<int>(after(rest, '.'), 10)};
  return name.rank >= 0 && name.number >= 0 && name.text() == text ? std::optional(name)
                                                                   : std::nullopt;
}

std::string FileName::text() const {
  const bool numbered = role == Role::kData || role == Role::kTemporary;
  std::string text =
      role == Role::kIndex ? "index." : fmt::format(FMT_COMPILE("rank-{:05}."), rank);
  text.append(attempt.text()).append(numbered ? "." + std::to_string(number) + "." : ".");
  return text.append(kEndings.at(static_cast<size_t>(role)));
}

std::string FileName::in(std::string_view folder) const { return join_path(folder, text()); }

std::string step_folder_name(int64_t step) { return fmt::format("step-{:09}", step); }

std::optional<int64_t> parse_step_folder_name(std::string_view name) {
  const auto step = parse_digits(after(name, '-'));
  return step && step_folder_name(*step) == name ? step : std::nullopt;
}

}  // namespace shardkeep::native
