#include "formats/common/file_names.h"

#include "base/text.h"
#include "catalog/limits.h"
#include "store/store.h"

namespace shardkeep {

std::optional<std::vector<int64_t>> numbers_in(std::string_view name, std::string_view pattern) {
  std::vector<int64_t> numbers;
  for (const char c : pattern) {
    size_t length = 1;
    if (c == '#') {
      length = std::min(name.size(), name.find_first_not_of("0123456789"));
      const auto number = parse_digits(name.substr(0, length));
      if (!number) return std::nullopt;
      numbers.push_back(*number);
    } else if (!name.starts_with(c)) {
      return std::nullopt;
    }
    name.remove_prefix(length);
  }
  return name.empty() ? std::optional(numbers) : std::nullopt;
}

void RankFiles::add(int64_t rank, const std::string& name) {
  if (rank < 0 || rank >= kMostRanks) {
    fail(Fault::kDamaged, "the number in {} is out of range", quote(join_path(folder_, name)));
  }
  const auto [other, added] = names_.emplace(rank, name);
  if (added) return;
  fail(Fault::kDamaged,
       "{} has the {} of rank {} twice, as {} and {}; remove the one that does not belong",
       quote(folder_), kind_, rank, quote(std::min(name, other->second)),
       quote(std::max(name, other->second)));
}

std::string RankFiles::path(int64_t rank) const { return join_path(folder_, names_.at(rank)); }

std::vector<int> RankFiles::missing(int64_t count) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < count; ++rank) {
    if (!names_.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void RankFiles::check(int64_t count) const {
  if (const std::vector<int> ranks = missing(count); !ranks.empty()) {
    fail(Fault::kDamaged, "in {}, the {} of {} is missing; {} saved it{}", quote(folder_), kind_,
         format_ranks(ranks), count_of(count, "rank"),
         empty() ? "" : fmt::format(", in files named like {}", quote(names_.begin()->second)));
  }
  if (const auto extra = names_.lower_bound(count); extra != names_.end()) {
    fail(Fault::kDamaged,
         "{} has a {} of rank {}, {}, but {} saved it. If a larger job has left that there, "
         "remove it",
         quote(folder_), kind_, extra->first, quote(extra->second), count_of(count, "rank"));
  }
}

}  // namespace shardkeep
