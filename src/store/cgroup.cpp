#include "store/cgroup.h"

#include <algorithm>
#include <fstream>
#include <iterator>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {

std::vector<std::string> cgroup_folders(std::string_view controller, const std::string& root) {
  std::vector<std::string> folders;
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is "<number>:<controllers, with commas>:<group>".
  for (std::string line; std::getline(groups, line);) {
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string names = line.substr(first + 1, second - first - 1);
    if (!names.empty() &&
        fmt::format(",{},", names).find(fmt::format(",{},", controller)) == std::string::npos)
      continue;
    const std::string top = fmt::format("{}/sys/fs/cgroup{}", root,
                                        names.empty() ? "" : fmt::format("/{}", controller));
    for (std::string group = line.substr(second + 1) + "/"; group.find('/') != std::string::npos;) {
      group.resize(group.rfind('/'));
      folders.push_back(top + group);
    }
  }
  return folders;
}

std::vector<std::string> kernel_words(const std::string& path) {
  std::ifstream file(path);
  return {std::istream_iterator<std::string>(file), std::istream_iterator<std::string>()};
}

std::optional<int64_t> kernel_number(const std::string& path, std::string_view key) {
  const std::vector<std::string> words = kernel_words(path);
  auto word = key.empty() ? words.begin() : std::ranges::find(words, key);
  if (!key.empty() && word != words.end()) ++word;
  return word != words.end() ? parse_digits(*word) : std::nullopt;
}

}  // namespace shardkeep
