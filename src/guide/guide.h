// A reshaping guide: rules, by name pattern, for how shards fit together and what they are called.
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "guide/risk.h"
#include "guide/rule.h"

namespace shardkeep {

struct GuideText {
  std::string text;
  std::string origin;  // For messages: "'my.guide'".
  // True if it was written for any model, so that its rules need not all match.
  bool is_general = false;
};

// The built-in guides are the files in guides/, named by their stems.
std::vector<std::string> builtin_guide_names();
std::optional<GuideText> builtin_guide(std::string_view name);

class Guide {
 public:
  Guide() = default;
  // Sizes come from `settings`, else from the guide's own lines, else from `config`. Fails, naming
  // the line, on bad syntax. A size with no value is an error only once it is needed.
  // `parameters` are the checkpoint's, among which an expression's has(PATTERN) looks.
  explicit Guide(const GuideText& source, const Sizes& config = {}, const Sizes& settings = {},
                 const std::vector<std::string>& parameters = {});

  const std::vector<Rule>& rules() const { return rules_; }
  bool is_empty() const { return rules_.empty(); }
  bool has(Verb verb) const;
  // If the renames are a complete translation, the names of its two sides; else empty.
  const std::vector<std::string>& namings() const { return namings_; }
  // The names in `config` that the guide uses.
  const std::vector<std::string>& used_sizes() const { return used_; }
  // Whether a `let` of its text gives `name` a value other than 0.
  bool declares(std::string_view name) const;
  // What its `allow` lines name. They are no part of `text`, so no checkpoint stores them.
  const Risks& allowed() const { return allowed_; }

  // Puts the rules of `other` after these. Its renames count only if this has none.
  void fall_back_on(const Guide& other);
  Guide without_renames() const;

  // Returns the text of an equivalent guide that needs no config and includes no other.
  std::string text(bool all_optional = false) const;

  struct Match {
    const Rule* rule = nullptr;
    const Pattern* pattern = nullptr;
    Captures captures;

    explicit operator bool() const { return rule != nullptr; }
  };
  // The first rule with one of `verbs` that has a pattern for `parameter` on its left side.
  Match find(std::initializer_list<Verb> verbs, std::string_view parameter) const;
  // Returns the rule for how tensor-parallel ranks hold `parameter`, or null.
  const Rule* layout_of(std::string_view parameter) const;
  // The name of the parameter that `parameter` is tied to, if a rule says so.
  std::optional<std::string> owner_of(std::string_view parameter) const;
  // Returns the name after all alias rules have been applied.
  std::string canonical(std::string parameter) const;

 private:
  friend class GuideParser;

  std::vector<Rule> rules_;
  std::vector<std::string> namings_;
  std::vector<std::string> used_;
  Risks allowed_;
  std::map<std::string, Evaluated, std::less<>> lets_;
};

// Runs `work`, which applies `rule` to the tensor `name`, and names both in any error.
template <typename Work>
auto applying(const Rule& rule, std::string_view name, const Work& work) {
  rule.require_sizes(name);
  try {
    return work();
  } catch (const Error& error) {
    if (error.fault() != Fault::kInvalid) throw;
    fail(Fault::kInvalid, "{} does not suit the rule {}: {}", quote(name), rule.describe(),
         error.what());
  }
}

// "line 3 of 'my.guide' refuses it: <the rule's comment>".
std::string refusal_by(const Rule& rule);

}  // namespace shardkeep
