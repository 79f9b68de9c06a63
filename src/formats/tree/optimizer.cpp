#include "formats/tree/optimizer.h"

#include <unordered_map>
#include <unordered_set>

namespace shardkeep::tree {
namespace {

constexpr std::string_view kFlatState = "state.";
constexpr std::string_view kFlatGroups = "param_groups.";

// A long list of numbers is one value.
Node members_of(const Node& list) {
  return list.form == Node::kValue && list.text.starts_with('[') ? from_json(list.text) : list;
}

bool is_group(const Node& group) {
  const Node* params = group.find("params");
  if (params == nullptr) return false;
  const Node list = members_of(*params);
  return list.form == Node::kList && std::ranges::all_of(list.members, [](const Member& member) {
           return member.node.integer() || member.node.as_string();
         });
}

bool is_nested(const Node& node) {
  const Node* groups = node.find("param_groups");
  const Node* state = node.find("state");
  return groups != nullptr && groups->form == Node::kList && !groups->members.empty() &&
         (state == nullptr || state->form == Node::kDict) &&
         std::ranges::all_of(groups->members, is_group, &Member::node);
}

bool is_flattened(const Node& node) {
  const auto starts = [](std::string_view prefix) {
    return [prefix](const Member& member) {
      const std::string& key = member.key.text;
      return member.key.is_text && key.starts_with(prefix) && key.rfind('.') > prefix.size();
    };
  };
  return node.form == Node::kDict && std::ranges::any_of(node.members, starts(kFlatGroups)) &&
         std::ranges::all_of(node.members, [&](const Member& member) {
           return starts(kFlatState)(member) || starts(kFlatGroups)(member);
         });
}

// Each parameter has its own copy of the settings, and so gets a group of its own.
Optimizer unflatten(Node node) {
  Optimizer optimizer;
  std::unordered_map<std::string, size_t> group_of;
  for (auto& [key, value] : node.members) {
    if (!key.text.starts_with(kFlatGroups)) continue;
    const size_t dot = key.text.rfind('.');
    const std::string name = key.text.substr(kFlatGroups.size(), dot - kFlatGroups.size());
    const auto [group, added] = group_of.try_emplace(name, optimizer.groups.size());
    if (added) optimizer.groups.push_back({{}, {{{name}, {}}}});
    const std::string setting = key.text.substr(dot + 1);
    if (setting == "param_names") continue;
    optimizer.groups[group->second].settings.add({setting}, std::move(value));
  }
  for (auto& [key, value] : node.members) {
    if (!key.text.starts_with(kFlatState)) continue;
    const std::string rest = key.text.substr(kFlatState.size());
    size_t dot = rest.rfind('.');
    while (dot != std::string::npos && !group_of.contains(rest.substr(0, dot))) {
      dot = dot == 0 ? std::string::npos : rest.rfind('.', dot - 1);
    }
    if (dot == std::string::npos) {
      optimizer.extras.add(key, std::move(value));
    } else {
      Node& opt_states = optimizer.groups[group_of[rest.substr(0, dot)]].parameters[0].opt_states;
      opt_states.add({rest.substr(dot + 1)}, std::move(value));
    }
  }
  return optimizer;
}

// Names that are relative to several modules may repeat, and then tell nothing.
bool has_repeated_names(const Node& groups) {
  std::unordered_set<std::string_view> seen;
  for (const Member& group : groups.members) {
    const Node* names = group.node.find("param_names");
    if (names == nullptr) continue;
    for (const Member& name : names->members) {
      if (!seen.insert(name.node.text).second) return true;
    }
  }
  return false;
}

}  // namespace

bool Optimizer::is_one(const Node& node) { return is_nested(node) || is_flattened(node); }

Optimizer Optimizer::from_state_dict(Node node) {
  if (!is_nested(node)) return unflatten(std::move(node));
  Node state = node.take("state").value_or(Node());
  // By text alone, as torch.distributed.checkpoint turns numbers into strings.
  std::unordered_map<std::string, Member*> unclaimed;
  for (Member& member : state.members) {
    if (member.node.form == Node::kDict) unclaimed[member.key.text] = &member;
  }
  Optimizer optimizer;
  Node groups = node.take("param_groups").value_or(Node());
  const bool named = !has_repeated_names(groups);
  for (auto& [unused, settings] : groups.members) {
    const Node params = members_of(settings.take("params").value_or(Node()));
    const Node names = settings.take("param_names").value_or(Node());
    Group group{std::move(settings), {}};
    for (size_t i = 0; i < params.members.size(); ++i) {
      const Node& param = params.members[i].node;
      const auto text = param.as_string();
      Parameter parameter{{text.value_or(param.text), text.has_value()}, {}};
      if (const auto found = unclaimed.extract(parameter.key.text)) {
        parameter.opt_states = std::exchange(found.mapped()->node, Node{Node::kTensor});
      }
      if (!text && named && names.members.size() == params.members.size()) {
        if (const auto name = names.members[i].node.as_string()) parameter.key = {*name};
      }
      group.parameters.push_back(std::move(parameter));
    }
    optimizer.groups.push_back(std::move(group));
  }
  std::erase_if(state.members, [](const Member& member) {
    return member.node.form == Node::kTensor && !member.node.item.spec;  // Claimed above.
  });
  optimizer.extras = std::move(node);
  if (!state.members.empty()) optimizer.extras.add({"state"}, std::move(state));
  return optimizer;
}

Node Optimizer::state_dict() && {
  Node state = extras.take("state").value_or(Node());
  Node list{Node::kList};
  for (Group& group : groups) {
    Node params{Node::kList};
    for (auto& [key, opt_states] : group.parameters) {
      params.add({}, key.is_text ? Node::string(key.text) : Node::value(key.text));
      if (!opt_states.members.empty()) state.add(key, std::move(opt_states));
    }
    group.settings.add({"params"}, std::move(params));
    list.add({}, std::move(group.settings));
  }
  Node node;
  node.add({"state"}, std::move(state));
  node.add({"param_groups"}, std::move(list));
  for (auto& [key, value] : extras.members) node.add(key, std::move(value));
  return node;
}

}  // namespace shardkeep::tree
