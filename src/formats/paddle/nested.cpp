#include "formats/paddle/nested.h"

#include "formats/paddle/training.h"
#include "formats/tree/naming.h"
#include "tensor/items.h"

namespace shardkeep::paddle {
namespace {

using tree::Node;

bool is_layer_state(const Node& dict) {
  return dict.form == Node::kDict && !dict.members.empty() && !has_opt_states(dict) &&
         std::ranges::all_of(dict.members, [](const tree::Member& member) {
           return member.key.is_text && member.node.form == Node::kTensor;
         });
}

// A model's and an optimizer's keys may stand at the top level, alone or mixed.
Node with_keys(Node root) {
  if (is_layer_state(root)) return tree::under("model", std::move(root));
  if (!has_opt_states(root) || root.find("optimizer") != nullptr) return root;
  Node nested;
  Node loose;
  Node opt_states;
  const bool is_mixed = root.find("model") == nullptr;
  const Tensors all(root);
  for (auto& [key, node] : root.members) {
    const bool is_loose = is_mixed && node.form == Node::kTensor;
    const bool is_master = is_loose && key.text.ends_with(kMasterSuffix) &&
                           all.find(key.text.substr(0, key.text.rfind('.'))) != nullptr;
    (is_master || has_opt_states(tree::under(key.text, node)) ? opt_states
     : is_loose                                               ? loose
                                                              : nested)
        .add(key, std::move(node));
  }
  if (!loose.members.empty()) nested.add({"model"}, std::move(loose));
  nested.add({"optimizer"}, std::move(opt_states));
  return nested;
}

struct Model {
  std::string key;
  Training training;
  Owners owners;
  std::string optimizer_key;
};

// Gives the optimizer to the first model that has all of its parameters, or else to none.
Node assign(std::vector<Model>& models, const tree::Member& optimizer) {
  for (Model& model : models) {
    if (!model.optimizer_key.empty()) continue;
    Training training = model.training;
    Node rest = training.add_optimizer(optimizer.node, model.owners);
    if (training.by_static_name) continue;
    model.training = std::move(training);
    model.optimizer_key = optimizer.key.text;
    return rest;
  }
  models.push_back({"", {}, {}, optimizer.key.text});
  return models.back().training.add_optimizer(optimizer.node, {});
}

void mark_static_names(CheckpointBuilder& builder, const std::string& key) {
  builder.add(name_below(key, "@static_names"), value_item("true"));
  builder.note(
      key, fmt::format("the files do not say to which weights the state of {} belongs. It is kept "
                       "under Paddle's static names, such as 'linear_0.w_0', which only a program "
                       "that builds the same layers in the same order has",
                       quote(key)));
}

}  // namespace

void add_nested(CheckpointBuilder& builder, Node root, Record record) {
  if (root.form != Node::kDict) return tree::add_state(builder, std::move(root));
  root = with_keys(std::move(root));
  std::vector<Model> models;
  std::vector<tree::Member> optimizers;
  Node rest;
  for (auto& [key, node] : root.members) {
    const bool is_optimizer =
        has_opt_states(node) || (key.text == "optimizer" && is_layer_state(node));
    if (key.is_text && !is_optimizer && is_layer_state(node)) {
      Model& model =
          *models.insert(key.text == "model" ? models.begin() : models.end(), {key.text});
      model.training.add_weights(builder, node, model.owners);
    } else if (key.is_text && is_optimizer) {
      optimizers.push_back({key, std::move(node)});
    } else {
      rest.add(key, std::move(node));
    }
  }
  for (const tree::Member& optimizer : optimizers) {
    Node unknown = assign(models, optimizer);
    if (!unknown.members.empty()) rest.add({optimizer.key.text + "_extra"}, std::move(unknown));
  }
  for (const std::string_view key : {"global_step", "step"}) {
    const Node* step = record.counter.recorded_step ? nullptr : rest.find(key);
    if (step != nullptr) record.counter.recorded_step = step->integer();
  }
  Node state;
  for (const Model& model : models) {
    const std::string& own = model.optimizer_key;
    put_training(builder, model.training, record.counter, state, model.key, own,
                 optimizers.size() == 1 || own == "optimizer" ? "scheduler" : own + "_scheduler");
  }
  merge(state, std::move(rest));
  merge(state, std::move(record.companions));
  const bool is_sole = optimizers.size() == 1 && state.find("optimizer") == nullptr;
  tree::add_state(builder, std::move(state));
  for (const Model& model : models) {
    if (model.training.by_static_name)
      mark_static_names(builder, is_sole ? "optimizer" : escape_key(model.optimizer_key));
  }
}

}  // namespace shardkeep::paddle
