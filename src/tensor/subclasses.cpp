#include "tensor/subclasses.h"

#include <set>

#include "base/text.h"

namespace shardkeep {

std::string describe_subclass(std::string_view name, const Spec& spec) {
  const std::string_view type = std::string_view(spec.type).substr(kSubclassType.size());
  return fmt::format("{} is a {}, whose values only its class can work out", quote(name),
                     printable(type.substr(0, type.find(' '))));
}

std::vector<std::string> take_subclasses(std::vector<Entry>& entries) {
  std::set<std::string, std::less<>> names;
  for (const Entry& entry : entries) {
    if (is_subclass(entry.spec())) names.insert(entry.name);
  }
  if (names.empty()) return {};
  std::erase_if(entries, [&](const Entry& entry) {
    const std::string_view name = entry.name;
    for (size_t end = name.find('/'); end != std::string_view::npos;
         end = name.find('/', end + 1)) {
      if (names.contains(name.substr(0, end))) return true;
    }
    return names.contains(name);
  });
  find_ties(entries);
  return {names.begin(), names.end()};
}

}  // namespace shardkeep
