#include "guide/guide.h"

#include <set>

namespace shardkeep {
namespace {

struct BuiltinGuide {
  std::string_view name;
  std::string_view text;
};

const std::vector<BuiltinGuide>& builtin_guides() {
  static const std::vector<BuiltinGuide> guides = {
#include "builtin_guides.inc"
  };
  return guides;
}

bool is_translation(const Rule& rule) {
  return rule.verb == Verb::kRename || rule.verb == Verb::kAlias;
}

}  // namespace

class GuideParser {
 public:
  GuideParser(Guide& guide, const Sizes& config, const Sizes& settings,
              const std::vector<std::string>& parameters)
      : guide_(guide), config_(config), settings_(settings), parameters_(parameters) {}

  void read(const GuideText& source) {
    std::string_view rest = source.text;
    if (rest.starts_with("\xEF\xBB\xBF")) rest.remove_prefix(3);
    if (rest.find('\0') != std::string_view::npos || valid_utf8(std::string(rest)) != rest)
      fail(Fault::kInvalid, "{} is not text in UTF-8, and so is no guide", source.origin);
    for (int number = 1; !rest.empty(); ++number) {
      const size_t size = std::min(rest.find_first_of("\r\n"), rest.size());
      const std::string where = fmt::format("line {} of {}", number, source.origin);
      try {
        read_line(rest.substr(0, size), where, source.is_general);
      } catch (const Error& error) {
        fail(Fault::kInvalid, "{}: {}", where, error.what());
      }
      rest.remove_prefix(size);
      rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<size_t>(1, rest.size()));
    }
  }

 private:
  Evaluated lookup(const std::string& name) {
    if (name.starts_with(kHasCall)) {
      const Pattern pattern(name.substr(kHasCall.size()), lookup_);
      if (!pattern.lacking().empty()) return {std::nullopt, pattern.lacking()};
      const auto matches = [&](const std::string& other) { return !!pattern.match(other); };
      return {std::ranges::any_of(parameters_, matches) ? 1 : 0};
    }
    if (const auto found = settings_.find(name); found != settings_.end()) {
      guide_.used_.push_back(name);
      return {found->second};
    }
    if (const auto found = guide_.lets_.find(name); found != guide_.lets_.end())
      return found->second;
    const auto found = config_.find(name);
    if (found == config_.end()) return {std::nullopt, name};
    guide_.used_.push_back(name);
    return {found->second};
  }

  void read_line(std::string_view line, const std::string& where, bool is_general) {
    for (const std::string_view mark : {"\u00A0", "\u2192", "\u2013", "\u201C", "\u2018"}) {
      if (line.substr(0, line.find('#')).find(mark) == std::string_view::npos) continue;
      fail(Fault::kInvalid, "it has a typographic blank, arrow, dash or quote; type a plain one");
    }
    std::vector<std::string_view> words = split_text(line, " \t");
    const auto comment =
        std::ranges::find_if(words, [](std::string_view word) { return word[0] == '#'; });
    std::string_view remark;
    if (comment != words.end()) {
      remark = line.substr(static_cast<size_t>(comment->data() - line.data()));
      line.remove_suffix(remark.size());
      remark.remove_prefix(std::min(remark.find_first_not_of("# \t"), remark.size()));
      words.erase(comment, words.end());
    }
    if (words.empty()) return;
    if (words[0] == "let") return define(line.substr(line.find("let") + 3));
    if (words[0] == "include") return include(words);
    if (words[0] == "allow") {
      if (words.size() != 2) fail(Fault::kInvalid, "write allow NAME");
      guide_.allowed_.insert(parse_risk(words[1]));
      return;
    }
    if (words[0] == "namings") {
      if (words.size() != 3) fail(Fault::kInvalid, "write namings LEFT RIGHT");
      guide_.namings_ = {std::string(words[1]), std::string(words[2])};
      return;
    }
    auto rule = parse_rule(words, lookup_);
    if (!rule) return;
    rule->where = where;
    rule->comment = remark;
    rule->is_optional = rule->is_optional || is_general;
    guide_.rules_.push_back(std::move(*rule));
  }

  void define(std::string_view text) {
    const size_t sign = text.find('=');
    const std::vector<std::string_view> names = split_text(text.substr(0, sign), " \t");
    if (sign == std::string_view::npos || names.size() != 1 || names[0].size() < 2)
      fail(Fault::kInvalid, "write let NAME = VALUE, with a name of two or more letters");
    Evaluated value = evaluate(text.substr(sign + 1), lookup_);
    guide_.lets_[std::string(names[0])] = std::move(value);
  }

  void include(const std::vector<std::string_view>& words) {
    const auto builtin = words.size() == 2 ? builtin_guide(words[1]) : std::nullopt;
    if (!builtin) {
      fail(Fault::kInvalid, "include takes the name of a built-in guide: {}",
           quote_some(builtin_guide_names(), builtin_guides().size()));
    }
    if (included_.emplace(words[1]).second) read(*builtin);
  }

  Guide& guide_;
  const Sizes& config_;
  const Sizes& settings_;
  const std::vector<std::string>& parameters_;
  std::set<std::string> included_;
  SizeLookup lookup_ = [this](const std::string& name) { return lookup(name); };
};

std::vector<std::string> builtin_guide_names() {
  std::vector<std::string> names;
  for (const BuiltinGuide& guide : builtin_guides()) names.emplace_back(guide.name);
  return names;
}

std::optional<GuideText> builtin_guide(std::string_view name) {
  const auto found = std::ranges::find(builtin_guides(), name, &BuiltinGuide::name);
  if (found == builtin_guides().end()) return std::nullopt;
  return GuideText{std::string(found->text), "the built-in guide " + quote(name), true};
}

Guide::Guide(const GuideText& source, const Sizes& config, const Sizes& settings,
             const std::vector<std::string>& parameters) {
  GuideParser(*this, config, settings, parameters).read(source);
}

bool Guide::has(Verb verb) const { return std::ranges::count(rules_, verb, &Rule::verb) > 0; }

bool Guide::declares(std::string_view name) const {
  const auto found = lets_.find(name);
  return found != lets_.end() && found->second.value.value_or(0) != 0;
}

void Guide::fall_back_on(const Guide& other) {
  const bool renames = has(Verb::kRename) || has(Verb::kAlias);
  if (!renames) namings_ = other.namings_;
  std::set<std::string> known;
  for (const Rule& rule : rules_) known.insert(rule.text);
  for (const Rule& rule : other.rules_) {
    if (!(renames && is_translation(rule)) && !known.contains(rule.text)) rules_.push_back(rule);
  }
  used_.insert(used_.end(), other.used_.begin(), other.used_.end());
}

Guide Guide::without_renames() const {
  Guide guide = *this;
  std::erase_if(guide.rules_, is_translation);
  guide.namings_.clear();
  return guide;
}

std::string Guide::text(bool all_optional) const {
  std::string text;
  if (!namings_.empty()) text = fmt::format("namings {} {}\n", namings_[0], namings_[1]);
  for (const Rule& rule : rules_) {
    text += rule.text;
    if (rule.is_optional || all_optional) text += " optional";
    const bool gives_reason = rule.verb == Verb::kRefuse || rule.verb == Verb::kDrop;
    text += gives_reason && !rule.comment.empty() ? "  # " + rule.comment + "\n" : "\n";
  }
  return text;
}

Guide::Match Guide::find(std::initializer_list<Verb> verbs, std::string_view parameter) const {
  for (const Rule& rule : rules_) {
    if (std::ranges::count(verbs, rule.verb) == 0) continue;
    for (const Pattern& pattern : rule.left) {
      if (auto captures = pattern.match(parameter)) return {&rule, &pattern, std::move(*captures)};
    }
  }
  return {};
}

const Rule* Guide::layout_of(std::string_view parameter) const {
  return find({Verb::kSplit, Verb::kReplicate, Verb::kAverage, Verb::kRefuse}, parameter).rule;
}

std::optional<std::string> Guide::owner_of(std::string_view parameter) const {
  const Match tie = find({Verb::kTie}, parameter);
  if (!tie || tie.rule->right.empty()) return std::nullopt;
  tie.rule->require_sizes(parameter);
  std::string owner = tie.rule->right[0].fill(tie.captures);
  return owner == parameter ? std::nullopt : std::optional(std::move(owner));
}

std::string Guide::canonical(std::string parameter) const {
  for (const Rule& rule : rules_) {
    const auto captures = rule.verb == Verb::kAlias ? rule.left[0].match(parameter) : std::nullopt;
    if (!captures) continue;
    rule.require_sizes(parameter);
    parameter = rule.right[0].fill(*captures);
  }
  return parameter;
}

std::string refusal_by(const Rule& rule) {
  return fmt::format("{} refuses it{}", rule.where,
                     rule.comment.empty() ? "" : ": " + printable(rule.comment));
}

}  // namespace shardkeep
