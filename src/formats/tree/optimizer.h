// The state_dict of a PyTorch optimizer, and its names in a catalog.
#pragma once

#include "formats/tree/node.h"

namespace shardkeep::tree {

// These are the parts of names below an optimizer's name.
constexpr std::string_view kOptimizerType = "optimizer:";  // Starts the type of its container.
constexpr std::string_view kSettingsPart = "param_group";  // Below each parameter.
constexpr std::string_view kUnnamedPrefix = "@param";      // With the parameter's position.
// For unnamed parameters: each group's size.
constexpr std::string_view kPositionsPart = "@positions";
constexpr std::string_view kEmptyGroupPrefix = "@group";
constexpr std::string_view kExtrasPart = "@extra";

struct Optimizer {
  struct Parameter {
    Key key;  // Its name, or its position.
    Node opt_states;
  };
  struct Group {
    Node settings;
    std::vector<Parameter> parameters;
  };
  std::vector<Group> groups;
  Node extras;

  // Whether `node` has "state" and "param_groups", or is flattened as DCP can do.
  static bool is_one(const Node& node);
  static Optimizer from_state_dict(Node node);
  Node state_dict() &&;
};

}  // namespace shardkeep::tree
