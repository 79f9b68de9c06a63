#include "formats/megatron/groups.h"

#include "formats/megatron/masters.h"

namespace shardkeep::megatron {
namespace {

bool are_equal_values(const tree::Node& a, const tree::Node* b) {
  return b != nullptr && !a.has_tensors() && !b->has_tensors() && to_json(a) == to_json(*b);
}

}  // namespace

SavedGroups::SavedGroups(const tree::Node& optimizer) {
  find_in(optimizer);
  if (groups_.members.empty()) return;
  for (const auto& [key, node] : groups_.members[0].node.members) {
    if (key.text == "step" || node.has_tensors()) continue;
    const auto agrees = [&, &key = key, &node = node](const tree::Member& group) {
      return are_equal_values(node, group.node.find(key.text));
    };
    std::ranges::all_of(groups_.members, agrees) ? void(shared_.add(key, node))
                                                 : differing_.push_back(key.text);
  }
}

void SavedGroups::find_in(const tree::Node& node) {
  const auto count_by = [&](const tree::Node* step) {
    if (step != nullptr && step->text != "null" && counter_.members.empty())
      counter_.add({"step"}, *step);
  };
  for (const auto& [key, member] : node.members) {
    if (key.text == "common_step") count_by(&member);
    if (key.text == kScalerKey && extras_.members.empty() && member.form == tree::Node::kDict)
      extras_.add(key, member);
    if (key.text != kGroupsKey) find_in(member);
    for (size_t i = 0; key.text == kGroupsKey && i < member.members.size(); ++i) {
      tree::Node group = member.members[i].node;
      group.take("params");
      count_by(group.find("step"));
      const auto is_same = [&](const tree::Member& other) {
        return are_equal_values(group, &other.node);
      };
      if (std::ranges::none_of(groups_.members, is_same)) groups_.add({}, std::move(group));
    }
  }
}

tree::Optimizer SavedGroups::empty_optimizer() const { return {{{shared_, {}}}, extras_}; }

void SavedGroups::add_parameter(tree::Optimizer& optimizer, const std::string& name,
                                tree::Node states) const {
  add_step(states, counter_);
  optimizer.groups.at(0).parameters.push_back({{name}, std::move(states)});
}

void SavedGroups::keep_in(tree::Node& own, CheckpointBuilder& builder) const {
  if (differing_.empty()) return;
  own.add({kGroupsKey}, groups_);
  builder.note(
      "optimizer",
      fmt::format("{} does not say which parameter is in which group, so an optimizer "
                  "keeps its own {}. The saved groups are in '{}/{}'",
                  quote(builder.checkpoint().path), quote_some(differing_), kOwnKey, kGroupsKey));
}

}  // namespace shardkeep::megatron
