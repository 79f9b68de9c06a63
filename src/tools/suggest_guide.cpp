#include "tools/suggest_guide.h"

#include <map>

#include "base/text.h"
#include "guide/guide.h"

namespace shardkeep {

std::string suggest_guide(const Checkpoint& checkpoint) {
  std::string text = checkpoint.guide ? checkpoint.guide->text() : "";
  // Of parameters that differ only in their numbers, one may be unlike the others by chance.
  std::vector<std::string> patterns;
  std::map<std::string, std::string> lines;
  for (const LeftOut& out : checkpoint.left_out) {
    for (const std::string& suggestion : out.suggestions) {
      const std::vector<std::string_view> words = split_text(suggestion, "# ");
      const std::string key = fmt::format("{} {}", words.at(0) == "layers", words.at(1));
      const auto [line, added] = lines.emplace(key, suggestion);
      if (added) patterns.push_back(key);
      if (line->second.starts_with("replicate")) line->second = suggestion;
    }
  }
  if (patterns.empty())
    return text.empty() ? "# This checkpoint has no guide, and needs none.\n" : text;
  text +=
      "# No rule covers the following. These lines go only by the shards: check each. Shards that\n"
      "# differ may be split on any dimension, be fused (sections=, heads=), or need an average.\n";
  for (const std::string& pattern : patterns) text += lines[pattern] + "\n";
  return text;
}

}  // namespace shardkeep
