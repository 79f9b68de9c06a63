// Reads the folders "mp_rank_<tp>[_<stage>][_<ep>]" of an iteration.
#include "catalog/limits.h"
#include "formats/megatron/folder.h"
#include "formats/megatron/rank_buffers.h"
#include "formats/torch/file.h"
#include "formats/tree/naming.h"
#include "formats/tree/shards.h"

namespace shardkeep::megatron {
namespace {

using tree::Node;

class RanksReader {
 public:
  RanksReader(const std::shared_ptr<Store>& store, const std::string& folder)
      : store_(store), builder_(store, "megatron", folder), folder_(folder) {
    for (const std::string& name : store->list(folder)) {
      const auto numbers = rank_folder_numbers(name);
      if (numbers && !names_.emplace(*numbers, name).second)
        fail(Fault::kDamaged, "{} has both {} and {}", quote(folder), quote(names_[*numbers]),
             quote(name));
    }
  }

  Checkpoint read() && {
    rest_ = read_file(builder_, names_.begin()->second);
    read_settings();
    std::vector<RankState> ranks;
    for (int pp = 0; pp < pp_; ++pp) {
      for (int ep = 0; ep < ep_; ++ep) {
        for (int tp = 0; tp < tp_; ++tp) {
          if (!is_spared({tp, pp, ep})) ranks.push_back(read_rank({tp, pp, ep}));
        }
      }
    }
    if (ranks.size() != names_.size()) {
      fail(Fault::kDamaged,
           "{} has {} folders of ranks, but should have {}: some are from another save",
           quote(folder_), names_.size(), ranks.size());
    }
    if (!why_.empty()) builder_.note_unread_optimizer(why_);
    if (why_.empty() && groups_) {
      lend_masters(builder_, ranks);
      Node own;
      groups_->keep_in(own, builder_);
      if (!own.members.empty()) rest_.add({kOwnKey}, std::move(own));
    }
    tree::ShardCollector shards(builder_, tp_);
    for (size_t chunk = 0; chunk < ranks[0].stages.size(); ++chunk) {
      for (RankState& rank : ranks) {
        if (rank.stages.size() != ranks[0].stages.size())
          fail(Fault::kDamaged, "in {}, ranks have different numbers of virtual stages",
               quote(folder_));
        Stage& stage = (why_.empty() && rank.trained ? *rank.trained : rank.stages)[chunk];
        Node root = tree::under("model", std::move(stage.weights));
        if (!stage.optimizer.groups.empty())
          root.add({"optimizer"}, std::move(stage.optimizer).state_dict());
        for (auto& [key, node] : std::exchange(rest_, {}).members) root.add(key, std::move(node));
        shards.add(rank.tp, (static_cast<int>(chunk) * pp_) + rank.pp, rank.ep, std::move(root));
      }
    }
    return std::move(shards).finish();
  }

 private:
  Node read_file(CheckpointBuilder& builder, const std::string& name) const {
    const std::string folder = join_path(folder_, name);
    std::string path = join_path(folder, kRankFileName);
    const std::string older = join_path(folder, "model_rng.pt");
    if (!builder.store().status(path) && builder.store().status(older)) path = older;
    return torch::read_state(builder, builder.add_file(path, "the state of " + name));
  }

  void read_settings() {
    Checkpoint& checkpoint = builder_.checkpoint();
    checkpoint.own_guide = builtin_guide("megatron");
    checkpoint.sizes = sizes_of(rest_);
    // Megatron too takes a missing version for 0.
    checkpoint.sizes.emplace("checkpoint_version", 0);
    if (const auto notes = rest_.take(kNotesKey)) {
      checkpoint.sizes = sizes_of(*notes);
      rest_.take("checkpoint_version");  // It is among the sizes, if the source had one.
      const Node* guide = notes->find("guide");
      checkpoint.own_guide = {guide != nullptr ? guide->as_string().value_or("") : "",
                              "the checkpoint's guide"};
    }
    const auto size = [&](const char* key, size_t position) {
      const auto stated = checkpoint.sizes.find(key);
      int64_t count = stated == checkpoint.sizes.end() ? 1 : stated->second;
      const int64_t least = position > 0 ? 2 : 1;  // Otherwise no folder would have that number.
      for (const auto& [numbers, name] : names_) {
        if (stated == checkpoint.sizes.end() && position < numbers.size())
          count = std::max({count, std::min(numbers[position], kMostRanks) + 1, least});
      }
      if (count < 1 || count > kMostRanks)
        fail(Fault::kDamaged, "{} has a {} of {}", quote(folder_), key, count);
      return static_cast<int>(count);
    };
    tp_ = size("tensor_model_parallel_size", 0);
    if (!checkpoint.sizes.contains("pipeline_model_parallel_size") && has_only_expert_ranks())
      checkpoint.sizes["pipeline_model_parallel_size"] = 1;
    pp_ = size("pipeline_model_parallel_size", 1);
    ep_ = size("expert_model_parallel_size", pp_ > 1 ? 2 : 1);
    checkpoint.world_size = static_cast<int>(names_.size());
    if (const Node* step = rest_.find("iteration")) iteration_ = step->text;
    checkpoint.unchecked.emplace_back(
        "that no two ranks' files have changed places, which nothing records");
  }

  // With no saved arguments, "mp_rank_00_001" may be a stage or an expert-parallel rank. The first
  // and the last stage differ in what they have beside layers; expert-parallel ranks do not.
  bool has_only_expert_ranks() {
    const auto names_in = [](const Node& state) {
      std::vector<std::string> names;
      if (const Node* model = state.find("model")) {
        for (const tree::Member& member : tree::flattened(*model).members)
          names.push_back(member.key.text);
      }
      return names;
    };
    if (names_.rbegin()->first.size() != 2) return false;
    const Guide guide(builder_.checkpoint().own_guide.value_or(GuideText()));
    const std::vector<std::string> first = names_in(rest_);
    const auto is_expert = [&](const std::string& name) {
      return !!guide.find({Verb::kExperts}, name);
    };
    if (std::ranges::none_of(first, is_expert)) return false;
    CheckpointBuilder apart(store_, "megatron", folder_);
    return first == names_in(read_file(apart, names_.rbegin()->second));
  }

  std::vector<int64_t> numbers_of(const RankState& rank) const {
    std::vector<int64_t> numbers = {rank.tp};
    if (pp_ > 1) numbers.push_back(rank.pp);
    if (ep_ > 1) numbers.push_back(rank.ep);
    return numbers;
  }

  // Where experts are not cut, one process is a rank of both axes, and most pairs of ranks have no
  // folder. Their weights are in those of the same tensor-parallel or expert-parallel rank.
  bool is_spared(const RankState& rank) {
    const Sizes& sizes = builder_.checkpoint().sizes;
    const auto expert_tp = sizes.find("expert_tensor_parallel_size");
    const auto exists = [&](int tp, int ep) {
      return names_.contains(numbers_of({tp, rank.pp, ep}));
    };
    if (expert_tp == sizes.end() || expert_tp->second != 1 || exists(rank.tp, rank.ep))
      return false;
    bool has_experts = false;
    bool has_others = false;
    for (int tp = 0; tp < tp_; ++tp) has_experts = has_experts || exists(tp, rank.ep);
    for (int ep = 0; ep < ep_; ++ep) has_others = has_others || exists(rank.tp, ep);
    return has_experts && has_others;
  }

  RankState read_rank(RankState rank) {
    const auto name = names_.find(numbers_of(rank));
    if (name == names_.end()) {
      fail(Fault::kDamaged, "in {}, the folder {} is missing", quote(folder_),
           quote(rank_folder({{rank.tp, tp_}, {rank.pp, pp_}, {rank.ep, ep_}})));
    }
    Node own = name == names_.begin() ? Node() : read_file(builder_, name->second);
    Node& state = name == names_.begin() ? rest_ : own;
    if (const Node* step = state.find("iteration"); step != nullptr && step->text != iteration_) {
      fail(Fault::kDamaged, "in {}, {} is from iteration {}, and not from {}", quote(folder_),
           quote(name->second), printable(step->text), printable(iteration_));
    }
    for (auto weights = state.take("model");
         weights || (weights = state.take(fmt::format("model{}", rank.stages.size())));
         weights.reset()) {
      rank.stages.push_back({tree::flattened(std::move(*weights)), {}});
    }
    if (rank.stages.empty())
      fail(Fault::kDamaged, "in {}, {} has no model", quote(folder_), quote(name->second));
    const auto optimizer = state.take("optimizer");
    if (optimizer && why_.empty()) read_optimizer(rank, name->second, *optimizer);
    if (!optimizer && store_->status(buffers_of(name->second)))
      why_ = fmt::format("{} has a distrib_optim.pt, but not the groups that go with it",
                         quote(name->second));
    if (has_optimizer_.value_or(optimizer.has_value()) != optimizer.has_value())
      why_ = "only some ranks have it";
    has_optimizer_ = optimizer.has_value();
    return rank;
  }

  std::string buffers_of(const std::string& name) const {
    return join_path(join_path(folder_, name), "distrib_optim.pt");
  }

  void read_optimizer(RankState& rank, const std::string& name, const Node& optimizer) {
    const std::string path = buffers_of(name);
    if (!builder_.store().status(path)) {
      rank.trained = with_optimizer(builder_, rank.stages, optimizer, why_);
      if (groups_) why_ = fmt::format("{} has no distrib_optim.pt", quote(name));
      return;
    }
    if (!groups_) groups_.emplace(optimizer);
    BufferCollector buffers;
    try {
      buffers.add_gathered(
          torch::read_state(builder_, builder_.add_file(path, "the optimizer of " + name)));
    } catch (const Error& error) {  // The weights can still be read.
      if (error.fault() != Fault::kDamaged && error.fault() != Fault::kInvalid) throw;
      why_ = error.what();
      return;
    }
    rank.trained = with_buffers(builder_, rank.stages, buffers, *groups_, why_);
  }

  std::shared_ptr<Store> store_;
  CheckpointBuilder builder_;
  std::string folder_;
  std::map<std::vector<int64_t>, std::string> names_;
  Node rest_;  // Of the first rank.
  std::string iteration_;
  int tp_ = 1;
  int pp_ = 1;
  int ep_ = 1;
  std::optional<bool> has_optimizer_;
  std::optional<SavedGroups> groups_;  // Of a distributed optimizer.
  std::string why_;                    // Why the optimizer is left out, if it is.
};

}  // namespace

Checkpoint open_ranks(const std::shared_ptr<Store>& store, const std::string& folder) {
  return RanksReader(store, folder).read();
}

}  // namespace shardkeep::megatron
