#include "formats/deepspeed/rank_reader.h"

#include <array>

#include "formats/torch/file.h"
#include "tensor/items.h"
#include "tensor/names.h"

namespace shardkeep::deepspeed {
namespace {

using tree::Node;

// DeepSpeed's keys in the model file. Any other is the program's own, and stays at the top level.
constexpr std::array<std::string_view, 15> kEngineKeys = {"global_steps",
                                                          "global_samples",
                                                          "skipped_steps",
                                                          "dp_world_size",
                                                          "mp_world_size",
                                                          "ds_config",
                                                          "ds_version",
                                                          "data_sampler",
                                                          "random_ltd",
                                                          "sparse_tensor_module_names",
                                                          "checkpoint_parallel_dimensions",
                                                          "universal_checkpoint_info",
                                                          "num_experts",
                                                          "ds_autoep_layers",
                                                          "csr_tensor_module_names"};

// The engine's own objects, such as its loss scaler, are documented as dicts.
void keep_as_data(Node& node) {
  node.describes.clear();
  for (tree::Member& member : node.members) keep_as_data(member.node);
}

}  // namespace

RankReader::RankReader(CheckpointBuilder& builder, const RankFileSet& files)
    : builder_(builder), files_(files), model_(builder, files) {}

void RankReader::read_universal(const TagFiles& all, bool is_model_parallel) {
  has_only_shards_ = is_model_parallel;
  model_.rest.take("optimizer");
  training_ = deepspeed::read_universal(builder_, all, model_, is_model_parallel);
  if (files_.has_model_per_rank && !is_model_parallel) add_frozen();
}

void RankReader::read_partitions() {
  partitions_.emplace(builder_, files_, model_.ranks);
  if (model_.groups.empty() && model_.root()["module"].is_none())
    model_.groups = groups_in_fragments(*partitions_);
}

void RankReader::read_training(bool is_alone) {
  is_alone_ = is_alone;
  std::optional<Node> own = model_.rest.take("optimizer");
  if (partitions_) {
    training_ = read_zero(builder_, *partitions_, model_);
    partitions_.reset();
  } else if (own || !files_.expert_optimizers.empty()) {
    is_by_position_ = true;
    if (own)
      training_ = reading(model_.archive().path(),
                          [&] { return read_unsharded(builder_, model_, std::move(*own)); });
  } else if (!model_.groups.empty()) {
    note_missing_optimizer();
  }
  if (files_.has_model_per_rank) add_frozen();
}

bool RankReader::has_unnamed_state() const {
  const auto is_unnamed = [](const tree::Optimizer::Group& group) {
    return std::ranges::any_of(group.parameters, [](const auto& p) { return !p.key.is_text; });
  };
  return is_by_position_ &&
         (training_.masters.empty() || std::ranges::any_of(training_.optimizer.groups, is_unnamed));
}

void RankReader::note_missing_optimizer() {
  const std::string missing =
      fmt::format("in {}, the optimizer file of {} is missing (*_optim_states.pt)",
                  quote(files_.folder), format_ranks(files_.optimizers.missing(model_.ranks)));
  if (files_.has_model_per_rank) {
    fail(Fault::kDamaged, "{}. In stage 3 the weights are in those, and not in the model files",
         missing);
  }
  if (files_.mp_rank == 0) {
    builder_.note_gap("optimizer", missing);
    builder_.note("model", missing + ", so it has only the weights, in the dtype of training");
  }
}

void RankReader::add_frozen() {
  std::ranges::move(read_rank_models(builder_, files_, model_),
                    std::back_inserter(training_.masters));
}

Node RankReader::state() && {
  Node root = tree::under("model", weights(training_.masters));
  if (!training_.optimizer.groups.empty())
    root.add({"optimizer"}, optimizer(std::move(training_.optimizer)));
  if (files_.mp_rank > 0) return root;
  note_frozen(training_.wrapper);
  add_rest(root, std::move(training_.wrapper));
  return root;
}

// From stage 2 on, DeepSpeed lists the frozen parameters, unless it is told to leave them out.
void RankReader::note_frozen(const Node& wrapper) {
  const Node* stage = wrapper.find("zero_stage");
  const pickle::Object* frozen = model_.root().find("frozen_param_shapes");
  if (stage == nullptr || stage->integer() < 2 || frozen == nullptr || !frozen->is_none()) return;
  builder_.note_risk(
      "model",
      fmt::format("{} was saved with exclude_frozen_parameters, so it lacks any that the model "
                  "had. For an adapter that a Trainer saved, give its adapter_model file",
                  quote(files_.folder)),
      Risk::kPartialModel);
}

// In stage 3 the module has an empty tensor, or formerly one number, in place of a parameter.
bool RankReader::is_placeholder(const std::string& name, const Node& node) const {
  if (node.form != Node::kTensor) return false;
  if (has_only_shards_) return true;  // It may be a shard.
  const Dims& shape = node.item.spec->shape;
  return files_.has_model_per_rank && !model_.buffers.contains(name) && shape.size() == 1 &&
         shape[0] <= 1 && !name.ends_with("_extra_state");
}

Node RankReader::weights(const std::vector<std::pair<std::string, Item>>& masters) {
  std::unordered_map<std::string, Item> by_name;
  std::map<const Content*, Item> by_copy;  // For ties that only the sharing of storage tells.
  for (const auto& [name, master] : masters) {
    const Item* copy = model_.tensor(name);
    by_name[name] = copy != nullptr ? trained_in(master, copy->spec->dtype) : master;
    if (copy == nullptr || files_.has_model_per_rank || copy->spec->shape != master.spec->shape)
      continue;
    by_copy[copy->content.get()] = by_name[name];
    // The file of a tied module may be another stage's, and only some of its weights are shared.
    if (!has_only_shards_ && (files_.mp_rank == 0 || !name.starts_with(kTiedPrefix)))
      builder_.checkpoint().second_copies.push_back({name, master, *copy});
  }
  Node all;
  std::vector<std::string> lost;
  for (const auto& [key, node] : model_.module.members) {
    const auto owner = model_.owners.find(key.text);
    auto master = by_name.find(key.text);
    // DeepSpeed records all parameters without elements as tied to each other.
    const bool empty =
        node.form == Node::kTensor && !files_.has_model_per_rank && node.item.spec->bytes() == 0;
    if (master == by_name.end() && owner != model_.owners.end() && !empty)
      master = by_name.find(owner->second);
    if (master != by_name.end()) {
      all.add(key, Node::tensor(master->second));
    } else if (by_copy.contains(node.item.content.get())) {
      all.add(key, Node::tensor(by_copy[node.item.content.get()]));
    } else if (is_placeholder(key.text, node)) {
      lost.push_back(name_below("model", escape_key(key.text)));
    } else {
      all.add(key, node);
    }
  }
  for (const auto& [name, master] : masters) {
    if (model_.position(name) == model_.module.members.size())
      all.add({name}, Node::tensor(master));
  }
  if (!lost.empty()) {
    builder_.note_gap("model",
                      fmt::format("{} does not have the whole of {}, so that is left out",
                                  quote(files_.folder), quote_some(lost)),
                      lost);
  }
  return all;
}

Node RankReader::optimizer(tree::Optimizer state) const {
  for (tree::Optimizer::Group& group : state.groups) {
    if (is_by_position_) break;
    // Restores the order that the program likely had, which ZeRO has shuffled.
    std::ranges::stable_sort(group.parameters, {},
                             [&](const auto& p) { return model_.position(p.key.text); });
    for (auto& [key, opt_states] : group.parameters) {
      Node* step = opt_states.find("step");
      if (step != nullptr && step->form == Node::kTensor) step->item = untied(step->item);
    }
  }
  return std::move(state).state_dict();
}

void RankReader::add_rest(Node& root, Node engine) {
  if (auto scheduler = model_.rest.take("lr_scheduler"))
    root.add({"scheduler"}, std::move(*scheduler));
  if (!files_.expert_optimizers.empty() && is_alone_) {
    files_.expert_optimizers.check(files_.expert_optimizers.names().rbegin()->first + 1);
    Node& states = engine.add({"expert_parallel_ranks"}, {Node::kList});
    for (const auto& [rank, name] : files_.expert_optimizers.names()) {
      const SourceFile part =
          builder_.add_file(files_.expert_optimizers.path(rank),
                            fmt::format("the optimizer of expert-parallel rank {}", rank));
      states.add({}, torch::read_state(builder_, part));
    }
    builder_.note("",
                  "without ZeRO, the optimizer of a model with experts has no names. It is kept as "
                  "it is, in 'deepspeed/expert_parallel_ranks'");
  }
  for (auto& [key, node] : model_.rest.members) {
    const bool own = std::ranges::count(kEngineKeys, key.text) == 0 && key.text != "deepspeed" &&
                     root.find(key.text) == nullptr;
    engine.take(key.text);
    (own ? root : engine).add(key, std::move(node));
  }
  keep_as_data(engine);
  root.add({"deepspeed"}, std::move(engine));
}

}  // namespace shardkeep::deepspeed
