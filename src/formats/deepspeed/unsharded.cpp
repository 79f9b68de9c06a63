// Reads the optimizer of stage 0, whose state has no names.
#include "formats/common/identify.h"
#include "formats/deepspeed/flat.h"
#include "formats/deepspeed/training.h"
#include "tensor/items.h"

namespace shardkeep::deepspeed {
namespace {

using pickle::Object;
using tree::Node;

// Parameters of the module that lie end to end in one storage, or just one of them.
struct FlatParameters {
  Item values;
  std::vector<Shaped> parameters;
};

// The module's parameters, each under its first name.
template <typename Visit>
void for_each_parameter(const Model& model, const Visit& visit) {
  std::set<std::pair<int64_t, Dims>> seen;
  model.root()["module"].for_each_member([&](const Object& name, const Object& tensor) {
    const auto view = model.archive().view(tensor);
    if (view && is_half(view->dtype) && !model.buffers.contains(std::string(name.text)) &&
        seen.emplace(view->offset, view->shape).second) {
      visit(std::string(name.text), *view);
    }
  });
}

std::vector<FlatParameters> single_parameters(const Model& model) {
  std::vector<FlatParameters> all;
  for_each_parameter(model, [&](const std::string& name, const torch::View& view) {
    all.push_back({view.item(), {{name, view.shape}}});
  });
  return all;
}

// A fused optimizer makes the parameters of a group views of one tensor, and torch.save keeps that.
std::vector<FlatParameters> filled_storages(const Model& model) {
  std::map<int64_t, std::multimap<int64_t, std::pair<std::string, torch::View>>> storages;
  for_each_parameter(model, [&](const std::string& name, const torch::View& view) {
    storages[view.storage.begin].emplace(view.offset, std::pair(name, view));
  });
  std::vector<FlatParameters> all;
  for (const auto& [begin, views] : storages) {
    torch::View whole = views.begin()->second.second;
    const int64_t item = size_of(whole.dtype);
    FlatParameters flat;
    int64_t end = begin;
    for (const auto& [offset, named] : views) {
      if (offset != end) break;
      flat.parameters.push_back({named.first, named.second.shape});
      end += volume(named.second.shape) * item;
    }
    if (end != whole.storage.end || whole.offset != begin) continue;
    whole.shape = {(end - begin) / item};
    whole.strides = {item};
    flat.values = whole.item();
    all.push_back(std::move(flat));
  }
  return all;
}

void collect_tensors(const Node& node, std::vector<Item>& items) {
  if (node.form == Node::kTensor) items.push_back(node.item);
  for (const tree::Member& member : node.members) collect_tensors(member.node, items);
}

// The part of `item`, which has the shape of `flat`, that belongs to each of its parameters.
std::vector<Item> split(const Item& item, const FlatParameters& flat) {
  if (flat.parameters.size() == 1 && flat.parameters[0].shape == item.spec->shape) return {item};
  std::vector<torch::View> views;
  item.pieces(Box::whole(item.spec->shape), [&](const Piece& piece) {
    views.push_back(
        {item.spec->dtype, item.spec->shape, piece.strides, piece.source, piece.offset, {}});
  });
  return FlatLayout::sliced(flat.parameters, 1).items(std::move(views));
}

std::vector<tree::Optimizer::Parameter> name_opt_states(const Node& opt_states,
                                                        const FlatParameters& flat) {
  std::vector<tree::Optimizer::Parameter> named;
  named.reserve(flat.parameters.size());
  for (const Shaped& parameter : flat.parameters) named.push_back({{parameter.name}, {}});
  for (const auto& [key, opt_state] : opt_states.members) {
    const bool follows = opt_state.form == Node::kTensor && key.text != "step" &&
                         opt_state.item.spec->shape == flat.values.spec->shape;
    const std::vector<Item> parts = follows ? split(opt_state.item, flat) : std::vector<Item>();
    for (size_t i = 0; i < named.size(); ++i) {
      Node& own = named[i].opt_states.add(key, opt_state);
      if (opt_state.form == Node::kTensor) own.item = follows ? parts[i] : untied(opt_state.item);
    }
  }
  return named;
}

}  // namespace

Training read_unsharded(CheckpointBuilder& builder, const Model& model, Node state) {
  Training training;
  const bool wrapped = state.find("optimizer_state_dict") != nullptr;
  Node inner =
      wrapped ? state.take("optimizer_state_dict").value_or(Node()) : std::exchange(state, {});
  const bool fused = state.find("fp32_groups_flat") != nullptr;
  std::vector<Item> masters;
  collect_tensors(state.take(fused ? "fp32_groups_flat" : "fp32_groups").value_or(Node()), masters);
  training.wrapper = std::move(state);
  if (!tree::Optimizer::is_one(inner)) {
    training.wrapper.add({"optimizer"}, std::move(inner));
    return training;
  }
  training.optimizer = tree::Optimizer::from_state_dict(std::move(inner));
  size_t count = 0;
  for (const auto& group : training.optimizer.groups) count += group.parameters.size();
  if (masters.empty()) return training;
  const auto is_real = [](const Item& item) { return is_float(item.spec->dtype); };
  if (count != masters.size() || !std::ranges::all_of(masters, is_real)) {
    fail(Fault::kDamaged, "its master weights do not suit its optimizer");
  }
  const std::vector<FlatParameters> candidates =
      fused ? filled_storages(model) : single_parameters(model);
  std::vector<Item> values;
  std::ranges::transform(candidates, std::back_inserter(values), &FlatParameters::values);
  const std::vector<const Item*> found = identify(builder, masters, values);
  Node unnamed;
  size_t position = 0;
  for (tree::Optimizer::Group& group : training.optimizer.groups) {
    std::vector<tree::Optimizer::Parameter> parameters;
    for (tree::Optimizer::Parameter& parameter : group.parameters) {
      const Item& master = masters[position];
      const Item* own = found[position++];
      const FlatParameters* flat =
          own == nullptr ? nullptr : &candidates[static_cast<size_t>(own - values.data())];
      if (flat == nullptr) {
        unnamed.add(tree::Key::number(static_cast<int64_t>(position) - 1), Node::tensor(master));
        parameters.push_back(std::move(parameter));
        continue;
      }
      const std::vector<Item> parts = split(master, *flat);
      for (size_t i = 0; i < parts.size(); ++i)
        training.masters.emplace_back(flat->parameters[i].name, parts[i]);
      std::ranges::move(name_opt_states(parameter.opt_states, *flat),
                        std::back_inserter(parameters));
    }
    group.parameters = std::move(parameters);
  }
  if (!unnamed.members.empty()) {
    builder.note(
        "model",
        fmt::format("the files do not say whose {} of the master weights are. They are kept by "
                    "position in 'deepspeed/masters', and the model has its copies in 16 bits",
                    unnamed.members.size()));
    training.wrapper.add({"masters"}, std::move(unnamed));
  }
  return training;
}

}  // namespace shardkeep::deepspeed
