// Parses file names with numbers in them, such as ranks.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardkeep {

// The numbers of a name that is `pattern` with digits for each "#"; nothing for any other name.
std::optional<std::vector<int64_t>> numbers_in(std::string_view name, std::string_view pattern);

// One file for each rank. Ranks are parsed, so neither their spelling nor their order matters.
class RankFiles {
 public:
  // `kind` is for messages: "optimizer file".
  RankFiles(std::string folder, std::string kind)
      : folder_(std::move(folder)), kind_(std::move(kind)) {}

  // Fails if the rank has one already.
  void add(int64_t rank, const std::string& name);
  bool empty() const { return names_.empty(); }
  const std::map<int64_t, std::string>& names() const { return names_; }
  std::string path(int64_t rank) const;

  // The ranks below `count` that have no file.
  std::vector<int> missing(int64_t count) const;
  // Fails unless the ranks are just those below `count`.
  void check(int64_t count) const;

 private:
  std::string folder_;
  std::string kind_;
  std::map<int64_t, std::string> names_;
};

}  // namespace shardkeep
