// An optimizer's groups, where the files do not say which parameter is in which.
#pragma once

#include "catalog/builder.h"
#include "formats/tree/optimizer.h"

namespace shardkeep::megatron {

// The top-level key of what only Megatron has, and the key of the saved groups below it.
constexpr const char* kOwnKey = "megatron";
constexpr const char* kGroupsKey = "param_groups";
constexpr const char* kScalerKey = "grad_scaler";
// A setting of groups that depends on the layout, and so is not stored with a parameter.
constexpr const char* kExpertFlag = "is_expert_parallel";

class SavedGroups {
 public:
  // Takes all groups that are nested in `optimizer`, and the first loss scaler.
  explicit SavedGroups(const tree::Node& optimizer);

  // An optimizer with one group, which has the settings that all groups share.
  tree::Optimizer empty_optimizer() const;
  void add_parameter(tree::Optimizer& optimizer, const std::string& name, tree::Node states) const;
  // If the groups differ, adds them to `own` and notes that.
  void keep_in(tree::Node& own, CheckpointBuilder& builder) const;

 private:
  void find_in(const tree::Node& node);

  tree::Node groups_{tree::Node::kList};
  tree::Node shared_;
  std::vector<std::string> differing_;
  tree::Node counter_;
  tree::Node extras_;
};

}  // namespace shardkeep::megatron
