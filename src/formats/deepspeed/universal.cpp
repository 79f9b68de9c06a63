// Reads the folder that ds_to_universal makes for each parameter.
#include "formats/deepspeed/folder.h"
#include "formats/deepspeed/training.h"
#include "formats/torch/file.h"
#include "formats/torch/unpickler.h"
#include "tensor/views.h"

namespace shardkeep::deepspeed {
namespace {

using pickle::Object;
using tree::Node;

class UniversalReader {
 public:
  UniversalReader(CheckpointBuilder& builder, const TagFiles& files, const Model& model,
                  bool is_model_parallel)
      : builder_(builder),
        files_(files),
        model_(model),
        is_model_parallel_(is_model_parallel),
        folder_(join_path(files.folder, "zero")),
        common_(torch::Archive::open(builder.add_file(join_path(folder_, "optimizer_state.pt"),
                                                      "the settings of the optimizer"))) {}

  Training read() && {
    const Object& state = common_.root();
    reading(common_.path(), [&] {
      training_.wrapper = wrapper_state(builder_, common_, state);
      training_.optimizer.groups = groups_in(builder_, common_, state["param_groups"]);
      numbers_ = group_numbers(state["param_groups"]);
      if (const Object* opt_states = state.find(kOptStatesKey)) {
        opt_states_.clear();
        for (const Object* opt_state : opt_states->elements())
          opt_states_.emplace_back(opt_state->string());
      }
    });
    add_groups(model_.groups);
    // Further pipeline stages have further parameters.
    for (const auto& [mp_rank, own] : files_.ranks) {
      if (mp_rank == 0 || !own.models.names().contains(0)) continue;
      const auto archive =
          torch::Archive::open(builder_.add_file(own.models.path(0), "a model file"));
      std::vector<std::vector<Shaped>> groups;
      reading(archive.path(), [&] {
        const Object& shapes = archive.root()["param_shapes"];
        for (const Object* group : shapes.is_none() ? Object::Items() : shapes.elements()) {
          groups.push_back(shapes_in(*group));
        }
      });
      add_groups(groups);
    }
    auto& groups = training_.optimizer.groups;
    while (!groups.empty() && groups.back().parameters.empty() &&
           groups.back().settings.members.empty())
      groups.pop_back();
    if (seen_.empty() && state.find(kOptStatesKey) == nullptr) {
      fail(Fault::kInvalid, "the model files in {} do not list the parameters",
           quote(files_.folder));
    }
    if (common_.root()["param_groups"].items.empty() && opt_states_.empty())
      training_.optimizer = {};
    return std::move(training_);
  }

 private:
  void add_groups(const std::vector<std::vector<Shaped>>& groups) {
    for (size_t flat = 0; flat < groups.size(); ++flat) {
      auto& all = training_.optimizer.groups;
      const auto [number, added] = numbers_.try_emplace(static_cast<int64_t>(flat), all.size());
      if (added) all.emplace_back();
      for (const Shaped& parameter : groups[flat]) {
        if (!seen_.insert(parameter.name).second) continue;
        // Outside the braces: GCC 12 destroys a nested aggregate twice if what follows throws.
        Node opt_states = read_parameter(parameter, flat);
        all[number->second].parameters.push_back({{parameter.name}, std::move(opt_states)});
      }
    }
  }

  // From stage 3 the tensor is bare and flat; from the others it is in a dict, with its shape.
  Node read_file(const std::string& path, const Shaped& parameter, bool shaped) {
    const SourceFile part =
        builder_.add_file(path, fmt::format("the state of {}", quote(parameter.name)));
    Node node = torch::read_state(builder_, part);
    if (const Node* inner = node.find("param")) {
      Node tensor = *inner;
      node = std::move(tensor);
      if (is_model_parallel_) return node;  // `parameter` has the shape of a shard.
    }
    if (!shaped || node.form != Node::kTensor || node.item.spec->shape == parameter.shape)
      return node;
    const Spec& spec = *node.item.spec;
    if (spec.shape.size() > 1 &&
        spec.shape[0] <= (parameter.shape.empty() ? 0 : parameter.shape[0]) &&
        std::equal(spec.shape.begin() + 1, spec.shape.end(), parameter.shape.begin() + 1,
                   parameter.shape.end())) {
      return node;  // Without the padding of the vocabulary.
    }
    if (is_model_parallel_ || spec.shape != Dims{volume(parameter.shape)}) {
      fail(Fault::kDamaged, "{} has shape {}, but its parameter {}", quote(path),
           to_string(spec.shape), to_string(parameter.shape));
    }
    return Node::tensor(reshaped(node.item, parameter.shape));
  }

  // ds_to_universal cuts the flat groups of such a run at the wrong places.
  void check_order(const Shaped& parameter, const Item& master) const {
    if (is_model_parallel_ || files_.ranks.at(0).has_model_per_rank ||
        !model_.may_be_round_robin() || master.spec->shape != parameter.shape ||
        model_.tensor(parameter.name) == nullptr ||
        model_.agrees(builder_, parameter.name, master)) {
      return;
    }
    fail(Fault::kDamaged,
         "in {}, {} is not the weight that the model file has. ds_to_universal scrambles a run "
         "with round_robin_gradients; give the checkpoint that it was made from",
         quote(folder_), quote(parameter.name));
  }

  // Adds the master, and returns the optimizer state.
  Node read_parameter(const Shaped& parameter, size_t flat) {
    const std::string folder = path_within(folder_, parameter.spelling, model_.archive().path());
    const Node master = read_file(join_path(folder, "fp32.pt"), parameter, true);
    if (master.form != Node::kTensor)
      fail(Fault::kDamaged, "{} holds no tensor", quote(join_path(folder, "fp32.pt")));
    check_order(parameter, master.item);
    training_.masters.emplace_back(parameter.name, master.item);
    Node opt_states;
    for (const std::string& key : opt_states_)
      opt_states.add({key},
                     read_file(path_within(folder, key + ".pt", common_.path()), parameter, true));
    const std::string step = join_path(folder, "step.pt");
    if (!has_steps_) has_steps_ = builder_.store().status(step).has_value();
    if (*has_steps_ || builder_.store().status(step)) {
      if (!*has_steps_)
        fail(Fault::kDamaged, "in {}, the step.pt of the first parameter is missing",
             quote(folder_));
      opt_states.add({"step"}, read_file(step, parameter, false));
      return opt_states;
    }
    common_.root()["optimizer_state_dict"]["state"].for_each_member(
        [&](const Object& key, const Object& state) {
          if (key.number != static_cast<int64_t>(flat) || state["step"].is_none()) return;
          opt_states.add({"step"}, torch::Unpickler(common_, builder_).node(state["step"]));
        });
    return opt_states;
  }

  CheckpointBuilder& builder_;
  const TagFiles& files_;
  const Model& model_;
  bool is_model_parallel_;
  std::vector<std::string> opt_states_ = {"exp_avg", "exp_avg_sq"};
  std::string folder_;
  torch::Archive common_;
  std::map<int64_t, size_t> numbers_;
  std::set<std::string> seen_;
  std::optional<bool> has_steps_;
  Training training_;
};

}  // namespace

Training read_universal(CheckpointBuilder& builder, const TagFiles& files, const Model& model,
                        bool is_model_parallel) {
  return UniversalReader(builder, files, model, is_model_parallel).read();
}

}  // namespace shardkeep::deepspeed
