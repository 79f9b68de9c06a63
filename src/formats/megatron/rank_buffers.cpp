#include "formats/megatron/rank_buffers.h"

#include "formats/megatron/buffer_layout.h"
#include "tensor/items.h"

namespace shardkeep::megatron {

std::optional<std::vector<Stage>> with_buffers(CheckpointBuilder& builder,
                                               std::vector<Stage> stages,
                                               const BufferCollector& buffers,
                                               const SavedGroups& groups, std::string& why) {
  if (buffers.is_empty()) {
    why = "distrib_optim.pt has no buffers";
    return std::nullopt;
  }
  // A state_dict is in the order of registration.
  const auto label = [&](size_t stage, const std::string& name) {
    return stages.size() > 1 ? fmt::format("model{}.{}", stage, name) : name;
  };
  std::vector<NamedWeight> weights;
  std::vector<std::string> names;
  std::map<Identity, size_t> numbers;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    for (const auto& [key, node] : stages[stage].weights.members) {
      if (node.form != tree::Node::kTensor ||
          !numbers.emplace(identity_of(node.item), weights.size()).second)
        continue;
      names.push_back(label(stage, key.text));
      weights.push_back({names.back(), node.item});
    }
  }
  const auto states = states_in_buffers(builder, buffers, weights, {names, false}, why);
  if (!states) return std::nullopt;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    stages[stage].optimizer = groups.empty_optimizer();
    for (auto& [key, node] : stages[stage].weights.members) {
      if (node.form != tree::Node::kTensor) continue;
      const size_t number = numbers.at(identity_of(node.item));
      tree::Node opt_states;
      for (const auto& [state, item] : (*states)[number])
        opt_states.add({state}, tree::Node::tensor(item));
      const auto master = opt_states.take(kMasterState);
      if (!master) continue;
      node.item = trained_in(master->item, node.item.spec->dtype);
      if (names[number] != label(stage, key.text)) continue;  // It is a tie's second name.
      builder.checkpoint().second_copies.push_back({key.text, master->item, weights[number].item});
      groups.add_parameter(stages[stage].optimizer, key.text, std::move(opt_states));
    }
  }
  return stages;
}

void lend_masters(CheckpointBuilder& builder, std::vector<RankState>& ranks) {
  const Guide guide(builtin_guide("megatron").value_or(GuideText()));
  // Ranks with the same stage, the same name and the same rank on this axis may have the same
  // weight.
  const auto place_of = [&](const RankState& rank, size_t stage, const std::string& name) {
    return std::tuple(rank.pp, stage, name, guide.find({Verb::kExperts}, name) ? rank.ep : rank.tp);
  };
  const auto for_each_stage = [&](const auto& visit) {
    for (RankState& rank : ranks) {
      for (size_t stage = 0; rank.trained && stage < rank.trained->size(); ++stage)
        visit(rank, stage, (*rank.trained)[stage]);
    }
  };
  std::map<decltype(place_of({}, 0, "")), std::pair<Item, tree::Node>> lent;
  std::map<const Stage*, std::set<std::string>> trained;
  for_each_stage([&](const RankState& rank, size_t number, const Stage& stage) {
    for (const auto& [key, opt_states] : stage.optimizer.groups.at(0).parameters) {
      trained[&stage].insert(key.text);
      lent.try_emplace(place_of(rank, number, key.text), stage.weights.find(key.text)->item,
                       opt_states);
    }
  });
  for_each_stage([&](const RankState& rank, size_t number, Stage& stage) {
    for (auto& [key, node] : stage.weights.members) {
      if (node.form != tree::Node::kTensor || trained[&stage].contains(key.text)) continue;
      const auto found = lent.find(place_of(rank, number, key.text));
      if (found == lent.end()) continue;
      const auto& [master, opt_states] = found->second;
      if (master.spec->shape != node.item.spec->shape || !is_rounded(builder, master, node.item))
        continue;
      node.item = master;
      stage.optimizer.groups.at(0).parameters.push_back({key, opt_states});
    }
  });
}

}  // namespace shardkeep::megatron
