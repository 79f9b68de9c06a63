// A pattern for the names of parameters.
#pragma once

#include <memory>
#include <vector>

#include "guide/sizes.h"

namespace re2 {
class RE2;
}

namespace shardkeep {

// What the wildcards of a pattern have matched.
struct Captures {
  std::vector<std::string> stars;
  std::map<char, int64_t> numbers;

  friend auto operator<=>(const Captures&, const Captures&) = default;
};

// "*" is any text, as little as will do. "{n}", with one letter, is a number; "{n+2}" is one that
// is 2 more than n; "{layers+1}" is just that number. After "re:" comes a regular expression.
class Pattern {
 public:
  Pattern(std::string_view text, const SizeLookup& lookup);

  // The pattern, with values in place of its expressions.
  const std::string& text() const { return text_; }
  // The names of sizes that had no value. It then matches any number there, and cannot be filled.
  const std::string& lacking() const { return lacking_; }
  bool is_regex() const { return parts_.empty(); }
  size_t stars() const;
  // The letters of its numbers, from left to right.
  std::string letters() const;

  std::optional<Captures> match(std::string_view name) const;
  std::string fill(const Captures& captures) const;

 private:
  struct Part {
    enum Kind : uint8_t { kText, kStar, kNumber, kUnknown };
    Kind kind = kText;
    std::string text;
    char letter = 0;
    int64_t shift = 0;
  };

  void add_text(std::string_view text);
  void add_braces(std::string_view inside, const SizeLookup& lookup);
  void compile(const std::string& regex);

  std::string text_;
  std::string lacking_;
  std::vector<Part> parts_;
  std::shared_ptr<const re2::RE2> regex_;  // Null if the pattern is just a name.
};

// The pattern that matches only `name`.
std::string literal_pattern(std::string_view name);

}  // namespace shardkeep
