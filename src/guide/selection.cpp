#include "guide/selection.h"

#include <fnmatch.h>

#include <ranges>
#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {
namespace {

bool matches(std::string glob, const std::string& name) {
  if (glob.size() > 1 && glob.back() == '/') glob.pop_back();
  return name == glob || ::fnmatch(glob.c_str(), name.c_str(), FNM_LEADING_DIR) == 0;
}

bool is_exclusion(const std::string& glob) { return glob.starts_with('!'); }

std::string without_mark(const std::string& glob) {
  return glob.substr(is_exclusion(glob) ? 1 : 0);
}

// `applies` says whether a glob, without its "!", is for the name in question.
template <typename Applies>
bool is_chosen_by(const std::vector<std::string>& globs, const Applies& applies) {
  bool is_included = std::ranges::all_of(globs, is_exclusion);
  for (const std::string& glob : globs) {
    if (!applies(without_mark(glob))) continue;
    if (is_exclusion(glob)) return false;
    is_included = true;
  }
  return is_included;
}

bool is_container(const Entry& entry) { return entry.spec().kind == Kind::kContainer; }

std::vector<std::string_view> split_at_stars(std::string_view text) {
  std::vector<std::string_view> parts;
  for (size_t star = text.find('*'); star != std::string_view::npos; star = text.find('*')) {
    parts.push_back(text.substr(0, star));
    text.remove_prefix(star + 1);
  }
  parts.push_back(text);
  return parts;
}

// What each "*" matches: as little as it can.
std::optional<std::vector<std::string_view>> captures(std::string_view pattern,
                                                      std::string_view name) {
  const std::vector<std::string_view> parts = split_at_stars(pattern);
  if (!name.starts_with(parts.front())) return std::nullopt;
  name.remove_prefix(parts.front().size());
  if (!name.ends_with(parts.back())) return std::nullopt;
  name.remove_suffix(parts.back().size());
  std::vector<std::string_view> found;
  for (size_t i = 1; i + 1 < parts.size(); ++i) {
    const size_t at = name.find(parts[i]);
    if (at == std::string_view::npos) return std::nullopt;
    found.push_back(name.substr(0, at));
    name.remove_prefix(at + parts[i].size());
  }
  found.push_back(name);
  return found;
}

[[noreturn]] void fail_unmatched(const std::vector<Entry>& entries, std::string_view pattern,
                                 std::string_view source) {
  std::vector<std::string> examples;
  std::unordered_set<std::string_view> seen;
  for (const Entry& entry : entries) {
    if (!is_container(entry) && seen.insert(top_level_key(entry.name)).second)
      examples.push_back(entry.name);
  }
  fail(Fault::kInvalid, "{} matches no name in {}, which has such names as {}", quote(pattern),
       quote(source), quote_some(examples));
}

// The result includes the containers that the chosen entries lie in.
std::vector<Entry> choose(const std::vector<Entry>& all, const Selection& selection,
                          std::string_view source, const std::vector<std::string>& absent) {
  if (selection.only.empty()) return all;
  for (const std::string& glob : selection.only) {
    const auto is_match = [&](const std::string& name) {
      return matches(without_mark(glob), name);
    };
    if (std::ranges::none_of(all, is_match, &Entry::name) &&
        !(is_exclusion(glob) && std::ranges::any_of(absent, is_match)))
      fail_unmatched(all, glob, source);
  }
  std::unordered_set<std::string_view> chosen;
  std::unordered_set<std::string_view> parents;
  for (const Entry& entry : all) {
    if (!selection.chooses(entry.name)) continue;
    const std::string_view name = *chosen.insert(entry.name).first;
    for (size_t at = name.find('/'); at != std::string_view::npos; at = name.find('/', at + 1)) {
      parents.insert(name.substr(0, at));
    }
  }
  std::vector<Entry> entries;
  std::ranges::copy_if(all, std::back_inserter(entries), [&](const Entry& entry) {
    return chosen.contains(entry.name) || (is_container(entry) && parents.contains(entry.name));
  });
  return entries;
}

// Returns whether the rule applied to a tensor or a value. A container follows what lies in it.
bool rename_all(std::vector<Entry>& entries, const Rename& rule) {
  const auto is_at_top = [&](const Entry& entry) { return top_level_key(entry.name) == rule.from; };
  const bool only_at_top = std::ranges::any_of(entries, is_at_top);
  bool used = false;
  for (Entry& entry : entries) {
    if (only_at_top && !is_at_top(entry)) continue;
    auto name = rule.apply(is_container(entry) ? entry.name + "/" : entry.name);
    if (!name) continue;
    if (is_container(entry)) {
      entry.name = name->ends_with('/') ? name->substr(0, name->size() - 1) : "";
      continue;
    }
    if (fmt::format("/{}/", *name).find("//") != std::string::npos) {
      fail(Fault::kInvalid, "renaming {} to {} makes {} of {}, which has an empty part",
           quote(rule.from), quote(rule.to), quote(*name), quote(entry.name));
    }
    used = true;
    entry.name = std::move(*name);
  }
  return used;
}

}  // namespace

Rename Rename::parse(std::string_view text) {
  const size_t sign = text.find('=');
  if (sign == std::string_view::npos) {
    fail(Fault::kInvalid, "{} is no rule for renaming; write OLD=NEW, as in ema=model",
         quote(text));
  }
  return {std::string(text.substr(0, sign)), std::string(text.substr(sign + 1))};
}

std::optional<std::string> Rename::apply(const std::string& name) const {
  if (from.find('*') != std::string::npos) {
    const auto found = captures(from, name);
    if (!found) return std::nullopt;
    std::string result;
    const std::vector<std::string_view> parts = split_at_stars(to);
    for (size_t i = 0; i < parts.size(); ++i) {
      if (i > 0 && i <= found->size()) result += (*found)[i - 1];
      result += parts[i];
    }
    return result;
  }
  const auto is_border = [&](size_t at) {
    const auto separates = [](char c) { return c == '/' || c == '.'; };
    return at == 0 || at == name.size() || separates(name[at - 1]) || separates(name[at]);
  };
  for (size_t at = name.find(from); at != std::string::npos; at = name.find(from, at + 1)) {
    if (is_border(at) && is_border(at + from.size()))
      return std::string(name).replace(at, from.size(), to);
  }
  return std::nullopt;
}

Catalog Selection::apply(const Catalog& catalog, std::string_view source,
                         const std::vector<std::string>& absent) const {
  const std::vector<Entry> chosen = choose(catalog.entries(), *this, source, absent);
  std::vector<Entry> entries = chosen;
  for (const Rename& rule : renames) {
    if (rule.from.empty() ||
        std::ranges::count(rule.to, '*') > std::ranges::count(rule.from, '*')) {
      fail(Fault::kInvalid,
           "cannot rename {} to {}: the old must not be empty, nor have fewer '*' than the new",
           quote(rule.from), quote(rule.to));
    }
    if (!rename_all(entries, rule)) fail_unmatched(entries, rule.from, source);
  }
  std::unordered_map<std::string, size_t> first;
  std::vector<Entry> kept;
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto [other, added] = first.emplace(entries[i].name, i);
    if (is_container(entries[i]) && (!added || entries[i].name.empty())) continue;
    if (!added) {
      fail(Fault::kInvalid, "{} and {} would both be named {}; leave one out, or rename it first",
           quote(chosen[other->second].name), quote(chosen[i].name), quote(entries[i].name));
    }
    if (entries[i].name != chosen[i].name) entries[i].add_history("from " + chosen[i].name);
    kept.push_back(std::move(entries[i]));
  }
  find_ties(kept);
  return Catalog(std::move(kept));
}

bool Selection::chooses(const std::string& name) const {
  return is_chosen_by(only, [&](const std::string& glob) { return matches(glob, name); });
}

bool Selection::wants(const std::string& name) const {
  // With "!model" and ema=model, the stored model is left out, and the state's is wanted.
  if (std::ranges::any_of(only, is_exclusion)) {
    std::string stored = name;
    for (const Rename& rule : std::views::reverse(renames)) {
      if (!rule.to.empty()) stored = Rename{rule.to, rule.from}.apply(stored).value_or(stored);
    }
    if (stored != name && chooses(stored)) return true;
  }
  return is_chosen_by(only, [&](std::string glob) {
    for (const Rename& rule : renames) {
      auto renamed = rule.apply(glob);
      if (!renamed) renamed = rule.apply(fmt::format("{}/", glob));
      if (renamed) glob = std::move(*renamed);
    }
    return glob.empty() || matches(glob, name);
  });
}

Catalog respelled(const Catalog& catalog, std::string_view from, std::string_view to) {
  std::vector<Entry> entries = catalog.entries();
  for (Entry& entry : entries) {
    if (top_level_key(entry.name) == from) entry.name.replace(0, from.size(), to);
  }
  find_ties(entries);
  return Catalog(std::move(entries));
}

}  // namespace shardkeep
