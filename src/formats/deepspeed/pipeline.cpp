#include "formats/deepspeed/pipeline.h"

#include "formats/torch/file.h"
#include "formats/tree/naming.h"
#include "tensor/views.h"

namespace shardkeep::deepspeed {
namespace {

using pickle::Object;
using tree::Node;

const Item* master_of(const Training& training, const std::string& name) {
  const auto found =
      std::ranges::find_if(training.masters, [&](const auto& m) { return m.first == name; });
  return found == training.masters.end() ? nullptr : &found->second;
}

void give_shape(Training& training, const std::string& name, const Dims& shape) {
  const auto shape_if_flat = [&](Item& item) {
    if (item.spec->shape == Dims{volume(shape)}) item = reshaped(item, shape);
  };
  for (auto& [own, master] : training.masters) {
    if (own == name) shape_if_flat(master);
  }
  for (tree::Optimizer::Group& group : training.optimizer.groups) {
    for (auto& [own, opt_states] : group.parameters) {
      for (auto& [key, opt_state] : opt_states.members) {
        if (own.text == name && opt_state.form == Node::kTensor && key.text != "step")
          shape_if_flat(opt_state.item);
      }
    }
  }
}

}  // namespace

std::vector<std::vector<Shaped>> groups_in_fragments(const Partitions& partitions) {
  std::vector<std::vector<Shaped>> groups(partitions.group_count());
  for (size_t flat = 0; flat < groups.size(); ++flat) {
    std::vector<Shaped>& group = groups[flat];
    for (size_t rank = 0; rank < partitions.size(); ++rank) {
      reading(partitions.archive(rank).path(), [&] {
        partitions.state(rank)
            .at("param_slice_mappings")
            .element(flat)
            .for_each_member([&](const Object& name, const Object& fragment) {
              if (group.empty() || group.back().spelling != name.string())
                group.push_back({plain_name(name), {0}, std::string(name.text)});
              group.back().shape[0] =
                  checked_add(group.back().shape[0], fragment.at("numel").integer());
              check_shape(group.back().shape);
            });
      });
    }
  }
  return groups;
}

Layers::Layers(CheckpointBuilder& builder, const LayerFiles& files, int64_t tp_rank)
    : builder_(builder), folder_(builder.checkpoint().path) {
  for (const auto& [number, names] : files) {
    const auto name = names.find(tp_rank);
    if (name == names.end()) {
      fail(Fault::kDamaged, "in {}, the file of layer {} for tensor-parallel rank {} is missing",
           quote(folder_), number, tp_rank);
    }
    const SourceFile part =
        builder.add_file(join_path(folder_, name->second), fmt::format("layer {}", number));
    Node& weights = layers_[number].weights = tree::flattened(torch::read_state(builder, part));
    if (weights.form != Node::kDict)
      fail(Fault::kDamaged, "{} holds no state_dict", quote(part.path()));
    for (tree::Member& member : weights.members) member.key.text = tree::unwrapped(member.key.text);
  }
}

void Layers::give(Layer& layer, const std::string& prefix, Model& model) const {
  for (const auto& [key, node] : layer.weights.members) model.add(prefix + key.text, node);
  layer.is_given = true;
}

void Layers::give_own(Model& model) {
  std::set<int64_t> numbers;
  for (const std::vector<Shaped>& group : model.groups) {
    for (const Shaped& parameter : group) {
      if (const auto number = parse_digits(parameter.name.substr(0, parameter.name.find('.'))))
        numbers.insert(*number);
    }
  }
  for (const int64_t number : numbers) {
    if (!layers_.contains(number)) {
      fail(Fault::kDamaged, "in {}, the file of layer {} is missing (layer_{:02}-*model_states.pt)",
           quote(folder_), number, number);
    }
    give(layers_[number], fmt::format("{}.", number), model);
  }
  for (std::vector<Shaped>& group : model.groups) {
    for (Shaped& parameter : group) {
      const Item* copy = model.tensor(parameter.name);
      if (copy == nullptr) continue;
      if (volume(copy->spec->shape) != volume(parameter.shape)) {
        fail(
            Fault::kDamaged,
            "in {}, the layer file has {} in the shape {}, but the optimizer has {} elements of it",
            quote(folder_), quote(parameter.name), to_string(copy->spec->shape),
            volume(parameter.shape));
      }
      parameter.shape = copy->spec->shape;
    }
  }
}

bool Layers::could_be(const Layer& layer, const std::vector<Shaped>& parameters, size_t prefix,
                      const Training& training) const {
  return std::ranges::all_of(parameters, [&](const Shaped& parameter) {
    const Node* copy = layer.weights.find(std::string_view(parameter.name).substr(prefix));
    if (copy == nullptr || copy->form != Node::kTensor ||
        volume(copy->item.spec->shape) != volume(parameter.shape))
      return false;
    const Item* master = master_of(training, parameter.name);
    return master == nullptr || is_rounded(builder_, *master, copy->item);
  });
}

void Layers::give_tied(Model& model, Training& training) {
  std::map<std::string, std::vector<Shaped>> modules;
  for (const std::vector<Shaped>& group : model.groups) {
    for (const Shaped& parameter : group) {
      if (!parameter.name.starts_with(kTiedPrefix)) continue;
      modules[parameter.name.substr(0, parameter.name.find('.', kTiedPrefix.size()) + 1)].push_back(
          parameter);
    }
  }
  for (const auto& [prefix, parameters] : modules) {
    // With no masters, shapes alone cannot tell two modules apart.
    for (auto& [number, layer] : layers_) {
      if (layer.is_given ||
          (training.masters.empty() && (modules.size() > 1 || tied_.contains(prefix))) ||
          !could_be(layer, parameters, prefix.size(), training)) {
        continue;
      }
      layer.is_given = true;
      tied_.emplace(prefix, &layer);
    }
    if (!tied_.contains(prefix)) {
      if (training.masters.empty()) continue;
      builder_.note_risk(
          "model",
          fmt::format("no layer file in {} has the values of {}. Any buffers of it are missing, "
                      "and its weights are flat where no other file has their shapes",
                      quote(folder_), quote(prefix + "*")),
          Risk::kPartialModel);
      continue;
    }
    give(*tied_[prefix], prefix, model);
    for (const Shaped& parameter : parameters) {
      const Item* copy = model.tensor(parameter.name);
      if (copy != nullptr) give_shape(training, parameter.name, copy->spec->shape);
    }
  }
}

void Layers::give_rest(Model& model) {
  for (auto& [number, layer] : layers_) {
    if (!layer.is_given) give(layer, fmt::format("{}.", number), model);
  }
}

}  // namespace shardkeep::deepspeed
