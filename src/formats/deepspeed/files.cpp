#include "formats/deepspeed/files.h"

namespace shardkeep::deepspeed {

namespace {

std::string kind_on(std::string_view kind, int64_t mp_rank) {
  return mp_rank == 0 ? std::string(kind) : fmt::format("{} (mp_rank_{:02})", kind, mp_rank);
}

}  // namespace

RankFileSet::RankFileSet(const std::string& folder, int64_t mp_rank)
    : folder(folder),
      mp_rank(mp_rank),
      models(folder, kind_on("model file", mp_rank)),
      optimizers(folder, kind_on("optimizer file", mp_rank)),
      expert_optimizers(folder, kind_on("optimizer file for experts", mp_rank)) {}

bool TagFiles::is_ours(const std::string& name) {
  const TagFiles files("", {name});
  return !files.ranks.empty() || !files.layers.empty();
}

TagFiles::TagFiles(std::string path, const std::vector<std::string>& names, bool is_universal)
    : folder(std::move(path)), is_universal(is_universal) {
  // A universal folder may have the model file under both of its names, for any stage to load.
  const bool skips_stage3 =
      is_universal && std::ranges::count(names, "mp_rank_00_model_states.pt") > 0;
  for (const std::string& name : names) {
    if (!name.ends_with("_states.pt")) continue;
    std::vector<int64_t> numbers;
    const auto is = [&](std::string_view pattern) {
      numbers = numbers_in(name, pattern).value_or(std::vector<int64_t>());
      return !numbers.empty();
    };
    if (is("mp_rank_#_model_states.pt")) {
      of(numbers[0]).models.add(0, name);
    } else if (!skips_stage3 && is("zero_pp_rank_#_mp_rank_#_model_states.pt")) {
      of(numbers[1]).has_model_per_rank = true;
      of(numbers[1]).models.add(numbers[0], name);
    } else if (is("zero_pp_rank_#_mp_rank_#_optim_states.pt") ||
               is("bf16_zero_pp_rank_#_mp_rank_#_optim_states.pt")) {
      of(numbers[1]).optimizers.add(numbers[0], name);
    } else if (is("expp_rank_#_mp_rank_#_optim_states.pt")) {
      of(numbers[1]).expert_optimizers.add(numbers[0], name);
    } else if (is("layer_#_expert_#_mp_rank_#_model_states.pt")) {
      of(numbers[2]).experts[{numbers[0], numbers[1]}] = name;
    } else if (is("expert_#_mp_rank_#_model_states.pt")) {
      of(numbers[1]).experts[{-1, numbers[0]}] = name;
    } else if (is("layer_#-model_states.pt") || is("layer_#-model_#-model_states.pt")) {
      if (layers[numbers[0]].emplace(numbers.size() > 1 ? numbers[1] : 0, name).second) continue;
      fail(Fault::kDamaged, "{} has two files for layer {} of one rank", quote(folder), numbers[0]);
    }
  }
}

}  // namespace shardkeep::deepspeed
