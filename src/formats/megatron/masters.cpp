#include "formats/megatron/masters.h"

#include "formats/common/identify.h"
#include "tensor/items.h"

namespace shardkeep::megatron {
namespace {

using tree::Node;

struct Trained {
  std::vector<tree::Optimizer::Group> groups;
  std::vector<Item> masters;  // In the order of the groups' parameters.
};

// Returns false unless it is an optimizer with a master for each parameter.
bool add_optimizer(Trained& trained, const Node& state) {
  const Node* inner = state.find("optimizer");
  const Node* masters = state.find("fp32_from_fp16_params");
  if (inner == nullptr || masters == nullptr || !tree::Optimizer::is_one(*inner)) return false;
  std::vector<tree::Optimizer::Group> groups = tree::Optimizer::from_state_dict(*inner).groups;
  if (groups.size() != masters->members.size()) return false;
  for (size_t i = 0; i < groups.size(); ++i) {
    const std::vector<tree::Member>& own = masters->members[i].node.members;
    if (own.size() != groups[i].parameters.size()) return false;
    for (const auto& [key, master] : own) {
      if (master.form != Node::kTensor || !is_float(master.item.spec->dtype)) return false;
      trained.masters.push_back(master.item);
    }
    trained.groups.push_back(std::move(groups[i]));
  }
  return true;
}

}  // namespace

void add_step(Node& opt_states, const Node& settings) {
  const Node* step = settings.find("step");
  if (step == nullptr || opt_states.members.empty() || opt_states.find("step") != nullptr) return;
  Node& own = opt_states.add({"step"}, *step);
  if (own.form == Node::kTensor) own.item = untied(own.item);
}

std::optional<std::vector<Stage>> with_optimizer(CheckpointBuilder& builder,
                                                 std::vector<Stage> stages, const Node& optimizer,
                                                 std::string& why) {
  Trained trained;
  const auto add = [&](const Node& state) { return add_optimizer(trained, state); };
  // Experts have an optimizer of their own.
  if (optimizer.form == Node::kList
          ? !std::ranges::all_of(optimizer.members, add, &tree::Member::node)
          : !add(optimizer)) {
    why =
        "it is kept by position, without a master copy of each weight that would tell whose it is";
    return std::nullopt;
  }
  std::vector<Item> weights;
  std::vector<std::pair<Stage*, std::string>> owners;
  std::set<const Content*> seen;
  for (Stage& stage : stages) {
    for (const auto& [key, node] : stage.weights.members) {
      if (node.form != Node::kTensor || !is_float(node.item.spec->dtype) ||
          !seen.insert(node.item.content.get()).second) {
        continue;
      }
      weights.push_back(node.item);
      owners.emplace_back(&stage, key.text);
    }
    for (const auto& group : trained.groups) stage.optimizer.groups.push_back({group.settings, {}});
  }
  const std::vector<const Item*> found = identify(builder, trained.masters, weights);
  if (const auto unknown = std::ranges::count(found, nullptr); unknown > 0) {
    why = fmt::format("it is kept by position, and the values of {} do not tell whose they are",
                      count_of(unknown, "master weight"));
    return std::nullopt;
  }
  std::map<const Content*, Item> masters;
  size_t position = 0;
  for (size_t number = 0; number < trained.groups.size(); ++number) {
    for (auto& [key, opt_states] : trained.groups[number].parameters) {
      const Item& weight = *found[position];
      const auto& [stage, name] = owners[static_cast<size_t>(&weight - weights.data())];
      masters[weight.content.get()] = trained_in(trained.masters[position++], weight.spec->dtype);
      add_step(opt_states, trained.groups[number].settings);
      stage->optimizer.groups[number].parameters.push_back({{name}, std::move(opt_states)});
    }
  }
  for (Stage& stage : stages) {
    for (auto& [key, node] : stage.weights.members) {
      if (const auto master = masters.find(node.item.content.get()); master != masters.end())
        node.item = master->second;
    }
  }
  return stages;
}

}  // namespace shardkeep::megatron
