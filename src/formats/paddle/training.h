// A model and its optimizer as Paddle keeps them, and their names in a catalog.
#pragma once

#include "catalog/builder.h"
#include "formats/paddle/steps.h"
#include "formats/paddle/tensors.h"

namespace shardkeep::paddle {

// From static names, such as "linear_0.w_0", to structured ones.
using Owners = std::unordered_map<std::string, std::string>;

// Ends the key of a master weight in a sharded_state_dict.
constexpr const char* kMasterSuffix = ".w_0";

// Splits "<parameter>/moment1_0" into "<parameter>" and "moment1".
std::pair<std::string, std::string> split_opt_state_key(const std::string& key);

struct Training {
  Tensors weights;
  Tensors masters;
  Tensors opt_states;  // As "<parameter>/moment1_0".
  std::optional<tree::Node> scheduler;
  // The dtypes of weights that are stored only as their masters.
  std::unordered_map<std::string, DType> dtypes;
  // Pairs of a further name of such a weight, and its first name.
  std::vector<std::pair<std::string, std::string>> aliases;
  bool by_static_name = false;  // The masters and the optimizer state have static names.

  // Adds the weights, ties those with one static name, and records them in `owners`.
  void add_weights(CheckpointBuilder& builder, const tree::Node& dict, Owners& owners);
  // Adds an optimizer's state_dict or sharded_state_dict. Returns the other members of `dict`.
  tree::Node add_optimizer(tree::Node dict, const Owners& owners);
};

// Whether it has the keys of an optimizer's state_dict among its own.
bool has_opt_states(const tree::Node& dict);

// Adds the model, the optimizer and the scheduler to `root`, as far as it has them.
void put_training(CheckpointBuilder& builder, const Training& training, StepCounter& counter,
                  tree::Node& root, const std::string& model_key = "model",
                  const std::string& optimizer_key = "optimizer",
                  const std::string& scheduler_key = "scheduler");

}  // namespace shardkeep::paddle
