#include "guide/rule.h"

#include <set>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {
namespace {

struct Syntax {
  std::string_view word;
  Verb verb;
  std::string_view options;
  std::string_view sign;  // Between its two sides, if it can have them.
};

constexpr std::array<Syntax, 14> kSyntaxes = {{
    {"split", Verb::kSplit, "dim= size= sections= heads= ranges= view= interleaved default"},
    {"replicate", Verb::kReplicate, ""},
    {"average", Verb::kAverage, ""},
    {"refuse", Verb::kRefuse, ""},
    {"pad", Verb::kPad, "dim= size= multiple="},
    {"tie", Verb::kTie, "", "="},
    {"drop", Verb::kDrop, "zeros"},
    {"fp32", Verb::kFp32, ""},
    {"layers", Verb::kLayers, "count="},
    {"experts", Verb::kExperts, "count="},
    {"first", Verb::kFirst, ""},
    {"last", Verb::kLast, ""},
    {"alias", Verb::kAlias, "", "->"},
    {"rename", Verb::kRename,
     "dim= sections= groups= interleaved transpose beside= size= rotary= stack", "->"},
}};

std::string hint_among(std::string_view word, const std::vector<std::string_view>& known) {
  if (const auto near = near_match(word, known)) return fmt::format("did you mean {}?", *near);
  std::string all;
  for (const std::string_view one : known) all += fmt::format("{}{}", all.empty() ? "" : ", ", one);
  return "there are " + all;
}

const Syntax& syntax_of(std::string_view word) {
  const auto* found = std::ranges::find(kSyntaxes, word, &Syntax::word);
  if (found != kSyntaxes.end()) return *found;
  std::vector<std::string_view> known = {"let", "include", "namings", "allow"};
  for (const Syntax& syntax : kSyntaxes) known.push_back(syntax.word);
  fail(Fault::kInvalid, "{} is no kind of rule; {}", quote(word), hint_among(word, known));
}

std::string sorted_letters(const Pattern& pattern) {
  std::string letters = pattern.letters();
  std::ranges::sort(letters);
  return letters;
}

class RuleParser {
 public:
  RuleParser(const std::vector<std::string_view>& words, const SizeLookup& lookup)
      : words_(words), lookup_(lookup), syntax_(syntax_of(words[0])) {
    rule_.verb = syntax_.verb;
    rule_.text = syntax_.word;
  }

  std::optional<Rule> run() && {
    read_patterns(rule_.left);
    if (at_ < words_.size() && words_[at_] == syntax_.sign) {
      rule_.text += fmt::format(" {}", words_[at_++]);
      read_patterns(rule_.right);
    } else if (syntax_.sign == "->") {
      fail(Fault::kInvalid, "write {} OLD -> NEW, with blanks around the arrow", syntax_.word);
    }
    for (; at_ < words_.size(); ++at_) read_option(words_[at_]);
    check_options();
    check_patterns();
    return applies_ ? std::optional(std::move(rule_)) : std::nullopt;
  }

 private:
  void read_patterns(std::vector<Pattern>& patterns) {
    for (bool more = true; more;) {
      std::string_view word = at_ < words_.size() ? words_[at_++] : "";
      more = word.ends_with(',');
      if (more) word.remove_suffix(1);
      if (!word.starts_with("re:") && (word.find_first_of(",=\"'") != std::string_view::npos ||
                                       word.find("->") != std::string_view::npos)) {
        fail(Fault::kInvalid,
             "{} stands where a pattern should. Patterns have no quotes, a blank follows each "
             "comma between them, and options come after them",
             quote(word));
      }
      const Pattern& pattern = patterns.emplace_back(word, lookup_);
      if (!pattern.lacking().empty()) rule_.lacking = pattern.lacking();
      rule_.text += fmt::format(" {}{}", pattern.text(), more ? "," : "");
    }
  }

  // Puts its value, or else the expression, into the rule's text.
  std::optional<int64_t> number(std::string_view key, std::string_view expression, int64_t least) {
    const Evaluated found = evaluate(expression, lookup_);
    rule_.text += found.value ? std::to_string(*found.value) : std::string(expression);
    if (!found.value) rule_.lacking = found.lacking;
    if (found.value && *found.value < least) {
      // A rule that is switched off may have any values.
      too_small_ = fmt::format("{} must be at least {}, not {}", key, least, *found.value);
    }
    return found.value;
  }

  Dims numbers(std::string_view key, std::string_view list, int64_t least) {
    if (list.ends_with(',')) fail(Fault::kInvalid, "the list of {} must have no blanks", key);
    Dims all;
    for (const std::string_view expression : split_text(list, ",")) {
      if (!all.empty()) rule_.text += ',';
      all.push_back(number(key, expression, least).value_or(1));
    }
    return all;
  }

  // Reads ranges such as "0:4,8:10|4:8,10:12".
  void read_ranges(std::string_view text) {
    for (const std::string_view rank : split_text(text, "|")) {
      if (!rule_.ranges.empty()) rule_.text += '|';
      Spans& spans = rule_.ranges.emplace_back();
      for (const std::string_view range : split_text(rank, ",")) {
        const std::vector<std::string_view> ends = split_text(range, ":");
        if (ends.size() != 2) fail(Fault::kInvalid, "{} is no range such as 0:4", quote(range));
        if (!spans.empty()) rule_.text += ',';
        const int64_t begin = number("a range's start", ends[0], 0).value_or(0);
        rule_.text += ':';
        spans.push_back({begin, number("a range's end", ends[1], begin).value_or(begin) - begin});
      }
      if (spans.empty()) fail(Fault::kInvalid, "a rank has no range; write 0:0 for none");
    }
  }

  void read_option(std::string_view word) {
    const size_t sign = word.find('=');
    const std::string_view key = sign == std::string_view::npos ? word : word.substr(0, sign + 1);
    const std::string_view value = word.substr(key.size());
    std::vector<std::string_view> known = split_text(syntax_.options, " ");
    known.insert(known.end(), {"if=", "optional"});
    if (std::ranges::count(known, key) == 0) {
      fail(Fault::kInvalid, "{} is no option of {}; {}{}", quote(key), syntax_.word,
           hint_among(key, known),
           key == word ? " (A comma goes between patterns, and no blank around '='.)" : "");
    }
    if (!seen_.insert(key).second) fail(Fault::kInvalid, "{} is given twice", key);
    if (key.ends_with('=') && split_text(value, ",|").empty())
      fail(Fault::kInvalid, "{} needs a value, with no blank before it", key);
    if (key == "if=") {
      applies_ = evaluate(value, lookup_).value.value_or(0) != 0;
      return;
    }
    rule_.is_optional = rule_.is_optional || key == "optional";
    if (key != "optional") rule_.text += fmt::format(" {}", key);
    if (key == "dim=") rule_.dim = number(key, value, -int64_t{kMostDimensions}).value_or(0);
    if (key == "size=" || key == "count=") read_size(key, value);
    if (key == "multiple=") rule_.multiple = number(key, value, 1).value_or(1);
    if (key == "groups=") rule_.groups = number(key, value, 1).value_or(1);
    if (key == "sections=") rule_.sections = numbers(key, value, 1);
    if (key == "heads=") rule_.heads = numbers(key, value, 1);
    if (key == "view=") rule_.view = numbers(key, value, -1);
    if (key == "rotary=") rule_.rotary = numbers(key, value, 0);
    if (key == "ranges=") read_ranges(value);
    if (key == "beside=") rule_.text += rule_.beside.emplace(value, lookup_).text();
    rule_.interleaved = rule_.interleaved || key == "interleaved";
    rule_.transpose = rule_.transpose || key == "transpose";
    rule_.is_stack = rule_.is_stack || key == "stack";
    rule_.needs_zeros = rule_.needs_zeros || key == "zeros";
    rule_.is_default = rule_.is_default || key == "default";
  }

  // Only a split rule needs the size to have a value.
  void read_size(std::string_view key, std::string_view value) {
    const std::string lacking = rule_.lacking;
    rule_.size = number(key, value, 0);
    if (rule_.verb != Verb::kSplit) rule_.lacking = lacking;
  }

  void check_options() const {
    if (applies_ && !too_small_.empty()) throw Error(Fault::kInvalid, too_small_);
    const auto count = [&](std::initializer_list<std::string_view> keys) {
      return std::ranges::count_if(keys, [&](std::string_view key) { return seen_.contains(key); });
    };
    if (rule_.verb == Verb::kSplit && count({"size=", "sections=", "heads=", "ranges="}) > 1)
      fail(Fault::kInvalid, "give only one of size=, sections=, heads= and ranges=");
    if (rule_.verb == Verb::kSplit && rule_.sections.size() == 1)
      fail(Fault::kInvalid,
           "sections= takes their proportions, as in sections=1,1 for two equal ones");
    if (rule_.interleaved && rule_.verb == Verb::kSplit && rule_.heads.empty())
      fail(Fault::kInvalid, "interleaved needs heads=");
    if (rule_.interleaved && rule_.verb == Verb::kRename &&
        (rule_.sections.empty() || std::ranges::max(rule_.sections) > 1 ||
         seen_.contains("groups=") || rule_.left.size() + rule_.right.size() > 2)) {
      fail(Fault::kInvalid,
           "interleaved needs equal sections, as in sections=1,1, one name on each side, and no "
           "groups=");
    }
    if (seen_.contains("groups=") && rule_.sections.empty())
      fail(Fault::kInvalid, "groups= needs sections=");
    if (rule_.is_stack && (rule_.sections.empty() || std::ranges::max(rule_.sections) > 1 ||
                           rule_.left.size() > 1 || rule_.dim < 0)) {
      fail(Fault::kInvalid,
           "stack needs equal sections, as in sections=1,1, one name on the left, and a dim= that "
           "is not negative");
    }
    if (!rule_.rotary.empty() && rule_.rotary.size() != rule_.right.size())
      fail(Fault::kInvalid, "rotary= takes the size of a head for each name on the right");
    if (std::ranges::count(rule_.view, -1) > 1) fail(Fault::kInvalid, "view= has -1 twice");
  }

  void check_patterns() const {
    if (rule_.verb == Verb::kLayers || rule_.verb == Verb::kExperts) {
      for (const Pattern& pattern : rule_.left) {
        if (pattern.letters().size() == 1) continue;
        fail(Fault::kInvalid, "{} must have one number, as layers.{{n}}.* has",
             quote(pattern.text()));
      }
    }
    if (rule_.right.empty()) return;
    const size_t most = std::max(rule_.left.size(), rule_.right.size());
    if (most > 1 &&
        (rule_.verb != Verb::kRename || rule_.left.size() + rule_.right.size() > most + 1))
      fail(Fault::kInvalid, "only a rename can have several names, and only on one side");
    if (most > 1 && rule_.sections.size() != most)
      fail(Fault::kInvalid, "{0} names need sections= with {0} numbers", most);
    for (const std::vector<Pattern>* side : {&rule_.left, &rule_.right}) {
      for (const Pattern& pattern : *side) {
        if (pattern.is_regex())
          fail(Fault::kInvalid, "a rule with two sides cannot have a regular expression");
        if (pattern.stars() != rule_.left[0].stars() ||
            sorted_letters(pattern) != sorted_letters(side->front())) {
          fail(Fault::kInvalid, "{} does not have the same wildcards as the other names",
               quote(pattern.text()));
        }
      }
    }
    const std::string left = sorted_letters(rule_.left[0]);
    const std::string right = sorted_letters(rule_.right[0]);
    if (const auto& other = rule_.beside;
        other &&
        (other->is_regex() || !other->lacking().empty() || other->stars() > rule_.left[0].stars() ||
         !std::ranges::includes(left, sorted_letters(*other)) ||
         !std::ranges::includes(right, sorted_letters(*other)))) {
      fail(Fault::kInvalid, "beside= takes a name with only wildcards that both sides have");
    }
    if (rule_.verb == Verb::kTie && left != right)
      fail(Fault::kInvalid, "the two sides of a tie must have the same numbers");
    if (!std::ranges::includes(left, right) &&
        (rule_.verb != Verb::kRename || !std::ranges::includes(right, left))) {
      fail(Fault::kInvalid, "the right side has a number that the left side does not give");
    }
  }

  const std::vector<std::string_view>& words_;
  const SizeLookup& lookup_;
  const Syntax& syntax_;
  size_t at_ = 1;
  Rule rule_;
  std::set<std::string_view> seen_;
  bool applies_ = true;
  std::string too_small_;
};

}  // namespace

std::string Rule::describe() const {
  return fmt::format("{} ({})", quote(shorten(text, 120)), where);
}

void Rule::require_sizes(std::string_view name) const {
  if (lacking.empty()) return;
  fail(Fault::kInvalid,
       "for {}, {} needs {}, which no config gives. Pass the model's config, or set the value",
       quote(name), where, lacking);
}

size_t Rule::dim_in(const Dims& shape) const {
  const int64_t from_front = dim < 0 ? dim + std::ssize(shape) : dim;
  if (from_front < 0 || from_front >= std::ssize(shape))
    fail(Fault::kInvalid, "a tensor of shape {} has no dimension {}", to_string(shape), dim);
  return static_cast<size_t>(from_front);
}

std::optional<Rule> parse_rule(const std::vector<std::string_view>& words,
                               const SizeLookup& lookup) {
  return RuleParser(words, lookup).run();
}

std::vector<std::string_view> split_text(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const size_t size = std::min(text.find_first_of(separators), text.size());
    if (size > 0) parts.push_back(text.substr(0, size));
    text.remove_prefix(std::min(size + 1, text.size()));
  }
  return parts;
}

}  // namespace shardkeep
