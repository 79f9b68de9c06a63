#include "formats/deepspeed/model.h"

#include "catalog/limits.h"
#include "formats/torch/file.h"
#include "formats/torch/unpickler.h"
#include "formats/tree/naming.h"

namespace shardkeep::deepspeed {
namespace {

using pickle::Object;
using tree::Node;

torch::Archive open_first(CheckpointBuilder& builder, const RankFileSet& files) {
  if (!files.models.names().contains(0)) {
    fail(Fault::kDamaged,
         "in {}, the model file of rank 0 is missing ({}mp_rank_{:02}_model_states.pt). It alone "
         "has the names and shapes of the parameters",
         quote(files.folder), files.has_model_per_rank ? "zero_pp_rank_0_" : "", files.mp_rank);
  }
  return torch::Archive::open(
      builder.add_file(files.models.path(0), "the model file of rank 0", 0));
}

}  // namespace

std::string plain_name(const Object& name) { return tree::unwrapped(std::string(name.string())); }

std::vector<Shaped> shapes_in(const Object& dict) {
  std::vector<Shaped> shapes;
  dict.for_each_member([&](const Object& name, const Object& shape) {
    shapes.push_back({plain_name(name), torch::dims_of(shape), std::string(name.text)});
    check_shape(shapes.back().shape);
  });
  return shapes;
}

Model::Model(CheckpointBuilder& builder, const RankFileSet& files, Experts experts)
    : archive_(open_first(builder, files)) {
  reading(archive_.path(), [&] { read(builder); });
  for (auto& [key, node] : std::exchange(module, {}).members) add(key.text, std::move(node));
  if (experts == kWithExperts) add_experts(builder, files);
}

void Model::add(std::string name, Node node) {
  name = tree::unwrapped(std::move(name));
  if (positions_.emplace(name, module.members.size()).second)
    module.add({std::move(name)}, std::move(node));
}

void Model::read(CheckpointBuilder& builder) {
  if (root().find("module") == nullptr) fail(Fault::kDamaged, "it is no model file of DeepSpeed");
  if (!root()["ds_autoep_layers"].items.empty()) {
    fail(Fault::kInvalid, "it was trained with AutoEP, whose layout is not supported");
  }
  if (const Object& count = root()["dp_world_size"]; !count.is_none())
    ranks = count.integer(1, kMostRanks);
  if (const Object& shapes = root()["param_shapes"]; !shapes.is_none()) {
    if (!shapes.is_sequence()) {
      fail(Fault::kInvalid, "it is from a DeepSpeed before 0.6, whose layout is not supported");
    }
    for (const Object* group : shapes.elements()) groups.push_back(shapes_in(*group));
  }
  root()["shared_params"].for_each_member([&](const Object& alias, const Object& owner) {
    owners.emplace(plain_name(alias), plain_name(owner));
  });
  if (root()["buffer_names"].is_sequence()) {
    for (const Object* name : root()["buffer_names"].elements()) buffers.insert(plain_name(*name));
  }
  torch::Unpickler unpickler(archive_, builder);
  root().for_each_member([&](const Object& key, const Object& value) {
    const std::string_view name = key.text;
    if (name == "module" && !value.is_none()) module = tree::flattened(unpickler.node(value));
    for (const char* used : {"module", "param_shapes", "shared_params", "buffer_names",
                             "frozen_param_shapes", "frozen_param_fragments"}) {
      if (name == used || name.empty()) return;
    }
    if (!value.is_none()) rest.add({std::string(name)}, unpickler.node(value));
  });
  if (module.form != Node::kDict) fail(Fault::kDamaged, "its module is no state_dict");
}

void Model::add_experts(CheckpointBuilder& builder, const RankFileSet& files) {
  const Object& counts = root()["num_experts"];
  const bool by_layer = counts.is_sequence();
  const bool old = !files.experts.empty() && files.experts.begin()->first.first < 0;
  const int64_t layers = by_layer ? std::ssize(counts.elements()) : (counts.is_none() ? 0 : 1);
  for (int64_t layer = 0; layer < (old ? std::min<int64_t>(layers, 1) : layers); ++layer) {
    const int64_t count = reading(archive_.path(), [&] {
      return (by_layer ? counts.element(static_cast<size_t>(layer)) : counts)
          .integer(0, kMostRanks);
    });
    for (int64_t expert = 0; expert < count; ++expert) {
      const auto name = files.experts.find({old ? -1 : layer, expert});
      const std::string role = fmt::format("expert {} of MoE layer {}", expert, layer);
      if (name == files.experts.end()) {
        fail(Fault::kDamaged, "in {}, the file of {} is missing", quote(files.folder), role);
      }
      const SourceFile part = builder.add_file(join_path(files.folder, name->second), role);
      for (auto& [key, node] : torch::read_state(builder, part).members)
        add(key.text, std::move(node));
    }
  }
}

size_t Model::position(const std::string& name) const {
  const auto found = positions_.find(name);
  return found == positions_.end() ? module.members.size() : found->second;
}

const Item* Model::tensor(const std::string& name) const {
  const size_t at = position(name);
  const bool found = at < module.members.size() && module.members[at].node.form == Node::kTensor;
  return found ? &module.members[at].node.item : nullptr;
}

bool Model::may_be_round_robin() const {
  const Object& config = root()["ds_config"];
  return config.members().empty() || config["zero_optimization"]["round_robin_gradients"].is_true();
}

bool Model::agrees(CheckpointBuilder& builder, const std::string& name, const Item& master) const {
  const Item* copy = tensor(name);
  return copy != nullptr && copy->spec->shape == master.spec->shape &&
         is_rounded(builder, master, *copy);
}

Node wrapper_state(CheckpointBuilder& builder, const torch::Archive& archive, const Object& state) {
  Node wrapper;
  torch::Unpickler unpickler(archive, builder);
  state.for_each_member([&](const Object& key, const Object& value) {
    if (key.text == "zero_stage" && value.type == pickle::Type::kRecord) {
      wrapper.add({"zero_stage"}, unpickler.node(value.argument(0)));
    } else if (key.text == "loss_scaler" ||
               (value.items.empty() && value.size == 0 && !value.is_sequence() &&
                value.type != pickle::Type::kDict)) {
      wrapper.add({std::string(key.text)}, unpickler.node(value));
    }
  });
  return wrapper;
}

std::vector<tree::Optimizer::Group> groups_in(CheckpointBuilder& builder,
                                              const torch::Archive& archive,
                                              const Object& param_groups) {
  std::vector<tree::Optimizer::Group> groups;
  if (param_groups.is_none()) return groups;
  torch::Unpickler unpickler(archive, builder);
  for (const Object* group : param_groups.elements()) {
    groups.push_back({unpickler.node(*group), {}});
    if (groups.back().settings.form != Node::kDict) fail(Fault::kDamaged, "a group is no dict");
    groups.back().settings.take("params");
    groups.back().settings.take("param_names");
  }
  return groups;
}

std::map<int64_t, size_t> group_numbers(const Object& param_groups) {
  std::map<int64_t, size_t> numbers;
  for (size_t number = 0; !param_groups.is_none() && number < param_groups.elements().size();
       ++number) {
    for (const Object* flat : param_groups.element(number).at("params").elements()) {
      numbers[flat->integer()] = number;
    }
  }
  return numbers;
}

}  // namespace shardkeep::deepspeed
