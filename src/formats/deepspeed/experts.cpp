#include "formats/deepspeed/experts.h"

#include "catalog/limits.h"

namespace shardkeep::deepspeed {
namespace {

// "<layer>.deepspeed_moe.experts.deepspeed_experts.<id>.<rest>".
struct ExpertName {
  std::string before;
  int64_t id = 0;
  std::string after;

  static std::optional<ExpertName> parse(const std::string& name) {
    constexpr std::string_view kMark = "deepspeed_moe.experts.deepspeed_experts.";
    const size_t mark = name.rfind(kMark);
    if (mark == std::string::npos) return std::nullopt;
    const size_t begin = mark + kMark.size();
    const size_t end = std::min(name.find('.', begin), name.size());
    const auto id = parse_digits(std::string_view(name).substr(begin, end - begin));
    if (!id || *id >= kMostRanks) return std::nullopt;
    return ExpertName{name.substr(0, begin), *id, name.substr(end)};
  }

  std::string with(int64_t other) const { return fmt::format("{}{}{}", before, other, after); }

  // How many experts its layer has in all.
  int64_t count_in(const Model& model) const {
    int64_t count = 0;
    while (model.tensor(with(count)) != nullptr) ++count;
    return count;
  }
};

}  // namespace

int64_t expert_parallel_size(const Model& model, const std::vector<Shaped>& group,
                             int64_t partitions) {
  const auto first = group.empty() ? std::nullopt : ExpertName::parse(group[0].name);
  if (!first) return 1;
  if (partitions < model.ranks) return model.ranks / partitions;
  // BF16_Optimizer gives all groups the same count.
  int64_t local = 1;
  for (const std::vector<Shaped>& any : model.groups) {
    for (const Shaped& parameter : any) {
      const auto name = ExpertName::parse(parameter.name);
      if (name && name->before == first->before) local = std::max(local, name->id + 1);
    }
  }
  const int64_t size = first->count_in(model) / local;
  return size > 0 && model.ranks % size == 0 ? size : 1;
}

std::vector<Holders> holders_of(const Model& model, const std::vector<Shaped>& group,
                                int64_t expert_ranks, bool data_first) {
  const int64_t partitions = model.ranks / expert_ranks;
  std::vector<Holders> all(static_cast<size_t>(expert_ranks), {{}, group});
  for (int64_t rank = 0; rank < partitions * expert_ranks; ++rank) {
    const int64_t own = data_first ? rank / partitions : rank % expert_ranks;
    all[static_cast<size_t>(own)].ranks.push_back(static_cast<size_t>(rank));
  }
  for (size_t i = 0; expert_ranks > 1 && i < group.size(); ++i) {
    const auto name = ExpertName::parse(group[i].name);
    const int64_t count = name ? name->count_in(model) : 0;
    if (!name || count == 0 || count % expert_ranks != 0) {
      fail(Fault::kInvalid, "the experts' files do not tell which expert {} is on each rank",
           quote(group[i].name));
    }
    for (size_t own = 0; own < all.size(); ++own) {
      all[own].parameters[i].name =
          name->with(name->id + (static_cast<int64_t>(own) * (count / expert_ranks)));
    }
  }
  return all;
}

}  // namespace shardkeep::deepspeed
