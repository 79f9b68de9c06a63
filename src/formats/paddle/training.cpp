#include "formats/paddle/training.h"

#include <cstring>
#include <set>

#include "engine/derived.h"
#include "formats/common/optimizer_names.h"
#include "formats/tree/optimizer.h"
#include "tensor/items.h"
#include "tensor/views.h"

namespace shardkeep::paddle {
namespace {

using tree::Node;

// The accumulators of Paddle's own optimizers. A name that ends in another comes before that one.
constexpr std::array<std::string_view, 20> kAccumulators = {"moment1",
                                                            "moment2",
                                                            "moment2_max",
                                                            "beta1_pow_acc",
                                                            "beta2_pow_acc",
                                                            "velocity",
                                                            "moment",
                                                            "inf_norm",
                                                            "momentum",
                                                            "mean_square",
                                                            "mean_grad",
                                                            "_avg_squared_grad",
                                                            "_avg_squared_update",
                                                            "beta1_pow",
                                                            "beta2_pow",
                                                            "mu_product",
                                                            "momentum_decay_pow",
                                                            "rho",
                                                            "prevs",
                                                            "learning_rates"};

// Without the "_0" by which Paddle makes a name unique. Returns nothing if it has none.
std::optional<std::string> uncounted(const std::string& key) {
  const size_t mark = key.rfind('_');
  if (mark == std::string::npos || !parse_digits(std::string_view(key).substr(mark + 1))) return {};
  return key.substr(0, mark);
}

struct OptStateKey {
  std::string owner;
  std::string accumulator;
  bool is_static = true;
};

// "<static>[_fp32_master_0]_moment1_0", or "<structured>.moment1_0". A static graph has a master
// weight as "<static>_fp32_master_0", which gives no accumulator.
std::optional<OptStateKey> parse_opt_state_key(const std::string& key, const Owners& owners) {
  const std::string stem = uncounted(key).value_or("");
  constexpr std::string_view kMaster = "_fp32_master";
  if (stem.ends_with(kMaster)) return OptStateKey{stem.substr(0, stem.size() - kMaster.size()), ""};
  const auto split_at = [&](size_t mark) {
    OptStateKey opt_state{stem.substr(0, mark), stem.substr(mark + 1), stem[mark] == '_'};
    if (const auto owner = uncounted(opt_state.owner); owner && owner->ends_with(kMaster))
      opt_state.owner.resize(owner->size() - kMaster.size());
    return opt_state;
  };
  for (const std::string_view name : kAccumulators) {
    if (stem.size() <= name.size() + 1 || !stem.ends_with(name)) continue;
    const size_t mark = stem.size() - name.size() - 1;
    if (stem[mark] == '_' || stem[mark] == '.') return split_at(mark);
  }
  for (size_t mark = stem.size(); !owners.empty() && mark-- > 0;) {
    if (stem[mark] == '_' && owners.contains(split_at(mark).owner)) return split_at(mark);
  }
  return std::nullopt;
}

class Assembler {
 public:
  Assembler(CheckpointBuilder& builder, const Training& training, StepCounter& counter,
            std::string optimizer_key)
      : builder_(builder), training_(training), counter_(counter), key_(std::move(optimizer_key)) {}

  // Each weight's master stands in its place.
  void put_model(Node& root, const std::string& key) {
    std::map<const Content*, Item> masters;  // By weight, which may have several names.
    std::vector<SecondCopy> copies;
    for (const auto& [name, master] : named_masters().all()) {
      const Item* weight = training_.weights.find(name);
      if (weight == nullptr) continue;
      require_shape(name + "'s master weight", master, *weight);
      masters.emplace(weight->content.get(), trained_in(master, weight->spec->dtype));
      copies.push_back({name, master, *weight});
    }
    for (const auto& [name, weight] : training_.weights.all()) {
      const auto master = masters.find(weight.content.get());
      model_.add(name, master == masters.end() ? weight : master->second);
    }
    for (const auto& [name, master] : named_masters().all()) {
      const auto dtype = training_.dtypes.find(name);
      model_.add(name,
                 dtype == training_.dtypes.end() ? master : trained_in(master, dtype->second));
    }
    for (const auto& [alias, first] : training_.aliases) {
      if (const Item* item = model_.find(first)) model_.add(alias, Item(*item));
    }
    if (!model_.empty()) root.add({key}, model_.node());
    const auto is_derived = [&](const SecondCopy& c) {
      return is_rounded(builder_, c.item, c.copy);
    };
    if (std::ranges::all_of(copies, is_derived)) {
      std::ranges::move(copies, std::back_inserter(builder_.checkpoint().second_copies));
      return;
    }
    const std::string place = key == "model" ? "working" : key + "_working";
    Node& working = root.add({place}, {});
    for (const auto& [name, weight] : training_.weights.all()) {
      if (masters.contains(weight.content.get())) working.add({name}, Node::tensor(weight));
    }
    builder_.note_risk(key,
                       fmt::format("the weights in {} are not its master weights, rounded, so "
                                   "the files may not be from one save. {} has the masters, and "
                                   "{} the weights",
                                   quote(builder_.checkpoint().path), quote(key), quote(place)),
                       Risk::kMixedSaves);
  }

  void put_optimizer(Node& root) {
    std::vector<tree::Optimizer::Parameter> parameters;
    std::unordered_map<std::string, size_t> positions;
    const auto opt_states_of = [&](const std::string& name) -> Node& {
      const auto [found, added] = positions.try_emplace(name, parameters.size());
      if (added) parameters.push_back({{name}, {}});
      return parameters[found->second].opt_states;
    };
    std::set<std::string> owners;
    for (const auto& [key, item] : training_.opt_states.all())
      owners.insert(split_opt_state_key(key).first);
    // Files are in any order, and PyTorch's optimizers may be loaded by position.
    for (const auto& [name, item] : model_.all()) {
      if (owners.contains(name)) opt_states_of(name);
    }
    for (const auto& [key, item] : training_.opt_states.all()) {
      const auto [name, accumulator] = split_opt_state_key(key);
      opt_states_of(name).add({std::string(optimizer_state_name(accumulator))},
                              Node::tensor(shaped(key, item, model_.find(name))));
    }
    if (training_.by_static_name) {
      for (const auto& [name, master] : training_.masters.all())
        opt_states_of(name).add({"master_weight"}, Node::tensor(master));
    }
    if (!parameters.empty()) root.add({key_}, grouped(std::move(parameters)).state_dict());
  }

 private:
  const Tensors& named_masters() const {
    return training_.by_static_name ? none_ : training_.masters;
  }

  void require_shape(const std::string& what, const Item& item, const Item& weight) const {
    if (item.spec->shape == weight.spec->shape) return;
    fail(Fault::kDamaged,
         "in {}, {} has the shape {}, but its parameter {}. The files are not from one save, or "
         "are one rank's of several",
         quote(builder_.checkpoint().path), printable(what), to_string(item.spec->shape),
         to_string(weight.spec->shape));
  }

  // Paddle keeps one number in the shape [1].
  Item shaped(const std::string& key, const Item& item, const Item* weight) const {
    const std::string accumulator = split_opt_state_key(key).second;
    const bool is_moment = optimizer_state_name(accumulator) != accumulator;
    if (is_moment && weight != nullptr) require_shape(key, item, *weight);
    const bool follows = weight != nullptr && weight->spec->shape == item.spec->shape;
    const bool is_number = is_power_state(accumulator) || (!is_moment && !follows);
    return is_number && item.spec->shape == Dims{1} ? reshaped(item, {}) : item;
  }

  // Adds the step, and gives the betas.
  std::optional<Betas> count_steps(Node& opt_states) {
    const Node* first = opt_states.find(kFirstPowerState);
    if (first == nullptr) return std::nullopt;
    Betas powers{-1, -1};
    const auto read = [&](const Node* opt_state, double& power) {
      if (opt_state == nullptr || !opt_state->item.spec->shape.empty() ||
          !is_float(opt_state->item.spec->dtype))
        return;
      std::memcpy(&power, builder_.sample(opt_state->item, 0, 1, DType::kFloat64).data(),
                  sizeof power);
    };
    read(first, powers[0]);
    read(opt_states.find(kSecondPowerState), powers[1]);
    const auto [steps, betas] = counter_.count(powers, first->item.spec->dtype == DType::kFloat64);
    lacks_steps_ = lacks_steps_ || !steps;
    if (!steps) return betas;
    most_steps_ = std::max<int64_t>(most_steps_, *steps);
    const auto number = static_cast<float>(*steps);
    opt_states.add({std::string(kStepState)},
                   Node::tensor(builder_.add_in_memory(
                       tensor_spec(DType::kFloat32, {}), {},
                       {reinterpret_cast<const char*>(&number), sizeof number})));
    return betas;
  }

  tree::Optimizer grouped(std::vector<tree::Optimizer::Parameter> parameters) {
    tree::Optimizer optimizer;
    std::map<std::optional<Betas>, size_t> groups;
    for (tree::Optimizer::Parameter& parameter : parameters) {
      const auto betas = count_steps(parameter.opt_states);
      const auto [group, added] = groups.try_emplace(betas, groups.size());
      if (added) optimizer.groups.emplace_back();
      if (added && betas) {
        Node& pair = optimizer.groups.back().settings.add({"betas"}, {Node::kTuple});
        for (const double beta : *betas) pair.add({}, Node::real(beta));
      }
      optimizer.groups[group->second].parameters.push_back(std::move(parameter));
    }
    if (lacks_steps_) {
      builder_.note(key_, fmt::format("nothing in {} tells how many steps {} has made, which "
                                      "Paddle does not need, but PyTorch's optimizers do",
                                      quote(builder_.checkpoint().path), quote(key_)));
    }
    // A loss scaler can skip updates, but never add any.
    if (const auto step = builder_.checkpoint().step; step && most_steps_ > *step) {
      builder_.checkpoint().notes.push_back(
          {.key = key_,
           .text = fmt::format(
               "{} is of step {}, but {} has made {} steps, so the files may not be from one save",
               quote(builder_.checkpoint().path), *step, quote(key_), most_steps_),
           .is_gap = true,
           .risk = Risk::kMixedSaves});
    }
    return optimizer;
  }

  CheckpointBuilder& builder_;
  const Training& training_;
  StepCounter& counter_;
  std::string key_;
  Tensors model_;
  Tensors none_;
  bool lacks_steps_ = false;
  int64_t most_steps_ = 0;
};

}  // namespace

std::pair<std::string, std::string> split_opt_state_key(const std::string& key) {
  const size_t slash = key.rfind('/');
  const std::string accumulator = key.substr(slash + 1);
  return {key.substr(0, slash), uncounted(accumulator).value_or(accumulator)};
}

void Training::add_weights(CheckpointBuilder& builder, const Node& dict, Owners& owners) {
  for (const auto& [key, node] : dict.members) {
    if (node.form != Node::kTensor) continue;
    Item item = node.item;
    const std::string& first =
        node.text.empty() ? key.text : owners.emplace(node.text, key.text).first->second;
    const Item* twin = weights.find(weights.find(key.text) != nullptr ? key.text : first);
    // Two snapshots of one layer have the same static names, and may differ in a single row.
    const auto is_equal = [&] {
      return weights.find(key.text) != nullptr
                 ? is_rounded(builder, *twin, item)
                 : Deriver(builder.checkpoint().sources).are_equal({*twin, item});
    };
    const bool is_copy = twin != nullptr && same_kind_dtype_shape(*twin->spec, *item.spec) &&
                         (!is_float(item.spec->dtype) || is_equal());
    if (is_copy && is_float(item.spec->dtype)) {
      builder.checkpoint().second_copies.push_back({key.text, *twin, item});
      item = *twin;
    }
    // Processes that build different layers give the same static names to them.
    if (twin != nullptr && !is_copy && first != key.text) owners[node.text].clear();
    if (!weights.add(key.text, item) && !is_copy && is_float(item.spec->dtype)) {
      fail(Fault::kDamaged, "in {}, several files have {}, and they differ",
           quote(builder.checkpoint().path), quote(key.text));
    }
  }
}

Node Training::add_optimizer(Node dict, const Owners& owners) {
  if (auto state = dict.take("LR_Scheduler")) scheduler = std::move(state);
  std::vector<std::pair<OptStateKey, Item>> found;
  const Node kept = dict.take("master_weights").value_or(Node());
  for (const auto& [key, node] : kept.members) {
    if (node.form == Node::kTensor)
      found.emplace_back(OptStateKey{key.text, "", weights.find(key.text) == nullptr}, node.item);
  }
  Node rest;
  for (auto& [key, node] : dict.members) {
    auto opt_state = parse_opt_state_key(key.text, owners);
    const std::string stem = key.text.substr(0, key.text.rfind(kMasterSuffix));
    if (key.text == stem + kMasterSuffix && weights.find(stem) != nullptr)
      opt_state = {stem, "", false};
    if (opt_state && node.form == Node::kTensor) {
      found.emplace_back(std::move(*opt_state), node.item);
    } else {
      rest.add(key, std::move(node));
    }
  }
  by_static_name = std::ranges::any_of(found, [&](const auto& entry) {
    const auto owner = owners.find(entry.first.owner);
    return entry.first.is_static && (owner == owners.end() || owner->second.empty());
  });
  for (const auto& [opt_state, item] : found) {
    const std::string& name =
        opt_state.is_static && !by_static_name ? owners.at(opt_state.owner) : opt_state.owner;
    if (!(opt_state.accumulator.empty()
              ? masters.add(name, item)
              : opt_states.add(fmt::format("{}/{}_0", name, opt_state.accumulator), item)))
      fail(Fault::kDamaged, "{} has its {} twice", quote(name), printable(opt_state.accumulator));
  }
  return rest;
}

bool has_opt_states(const Node& dict) {
  return dict.form == Node::kDict && std::ranges::any_of(dict.members, [](const tree::Member& m) {
           return m.node.form == Node::kTensor
                      ? parse_opt_state_key(m.key.text, {}).has_value()
                      : m.key.text == "LR_Scheduler" || m.key.text == "master_weights";
         });
}

void put_training(CheckpointBuilder& builder, const Training& training, StepCounter& counter,
                  Node& root, const std::string& model_key, const std::string& optimizer_key,
                  const std::string& scheduler_key) {
  Assembler assembler(builder, training, counter, optimizer_key);
  assembler.put_model(root, model_key);
  assembler.put_optimizer(root);
  if (training.scheduler && root.find(scheduler_key) == nullptr)
    root.add({scheduler_key}, *training.scheduler);
  constexpr const char* kDoubt = "that no master weights are lost, as 16-bit weights have none";
  std::vector<std::string>& unchecked = builder.checkpoint().unchecked;
  const bool is_doubtful =
      std::ranges::any_of(training.opt_states.all(), [&](const auto& opt_state) {
        const Item* weight = training.weights.find(split_opt_state_key(opt_state.first).first);
        return training.masters.empty() && weight != nullptr && size_of(weight->spec->dtype) == 2;
      });
  if (is_doubtful && std::ranges::count(unchecked, kDoubt) == 0) unchecked.emplace_back(kDoubt);
}

}  // namespace shardkeep::paddle
