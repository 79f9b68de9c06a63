#include "formats/tree/naming.h"

#include <cstring>
#include <unordered_set>

#include "base/json.h"
#include "catalog/refusals.h"
#include "formats/tree/optimizer.h"
#include "tensor/items.h"
#include "tensor/names.h"

namespace shardkeep::tree {
namespace {

constexpr std::string_view kDataParallel = "module.";

// A module's state_dict, by the look of it.
bool is_weights(const Node& node) {
  return node.form == Node::kDict && !node.members.empty() && !node.is_subclass() &&
         std::ranges::all_of(node.members, [](const Member& member) {
           const std::string& key = member.key.text;
           return member.key.is_text &&
                  (member.node.is_one_tensor() || key.ends_with("_extra_state"));
         });
}

// Drops the prefixes of wrappers, unless that makes two keys one. DistributedDataParallel's goes
// only if all have it.
void unwrap(const std::vector<Key*>& keys, bool data_parallel) {
  std::vector<std::string> plain;
  plain.reserve(keys.size());
  for (const Key* key : keys) plain.push_back(unwrapped(key->text));
  const auto is_wrapped = [](const std::string& key) { return key.starts_with(kDataParallel); };
  if (data_parallel && std::ranges::all_of(plain, is_wrapped)) {
    for (std::string& key : plain) key.erase(0, kDataParallel.size());
  }
  if (std::unordered_set<std::string_view>(plain.begin(), plain.end()).size() < keys.size()) return;
  for (size_t i = 0; i < keys.size(); ++i) keys[i]->text = std::move(plain[i]);
}

void unwrap(Node& weights) {
  std::vector<Key*> keys;
  for (Member& member : weights.members) {
    if (member.key.is_text) keys.push_back(&member.key);
  }
  unwrap(keys, true);
}

bool has_text_keys(const Node& dict) {
  return std::ranges::all_of(dict.members, [](const Member& m) { return m.key.is_text; });
}

bool has_optimizer(const Node& node) {
  return Optimizer::is_one(node) || std::ranges::any_of(node.members, has_optimizer, &Member::node);
}

Item value_or_description(std::string json, std::string_view described) {
  if (described.empty()) return value_item(std::move(json));
  return plain_item(
      {.kind = Kind::kValue, .type = valid_utf8(fmt::format("{}{}", kDescriptionType, described))},
      std::move(json));
}

// The keys of a dict with tensors become parts of names, which come back as text or as numbers.
bool has_nameable_keys(const Node& dict) {
  return has_text_keys(dict) || std::ranges::all_of(dict.members, [](const Member& member) {
           return member.key.is_text != Key{member.key.text, false}.is_integer();
         });
}

// As Python's tolist gives them. `next` spells one element after another.
std::string nested_list(std::span<const int64_t> shape, const std::function<std::string()>& next) {
  if (shape.empty()) return next();
  std::string json = "[";
  for (int64_t i = 0; i < shape[0]; ++i)
    json += (i > 0 ? "," : "") + nested_list(shape.subspan(1), next);
  return json + "]";
}

class Namer {
 public:
  Namer(CheckpointBuilder& builder, const Provenance* provenance)
      : builder_(builder), provenance_(provenance) {}

  void add_root(Node root) {
    if (Node* model = provenance_ == nullptr ? root.find("model") : nullptr) {
      if (model->form == Node::kDict) unwrap(*model);
      has_own_module_ = std::ranges::any_of(model->members, [](const Member& member) {
        return member.key.text.starts_with(kDataParallel);
      });
    }
    add_members("", root);
  }

 private:
  void add_members(const std::string& name, Node& node) {
    size_t index = 0;
    for (auto& [key, member] : node.members) {
      const bool keyed = node.form == Node::kDict;
      add(name_below(name, keyed ? escape_key(key.text) : std::to_string(index++)), member);
    }
  }

  // Whether a dict of plain values has a name for each, or is one value.
  bool is_entered(const std::string& name, const Node& node) const {
    if (node.form != Node::kDict || !has_text_keys(node)) return false;
    return provenance_ != nullptr ? !provenance_->whole_dicts.contains(name)
                                  : name.find('/') == std::string::npos;
  }

  void add(const std::string& name, Node& node) {
    if (node.form == Node::kTensor) return add_tensor(name, node.item);
    if (Optimizer::is_one(node) &&
        (provenance_ == nullptr || provenance_->optimizers.contains(name))) {
      return add_optimizer(name, Optimizer::from_state_dict(std::move(node)));
    }
    if (!is_entered(name, node) && !node.has_tensors() && !has_optimizer(node)) {
      return builder_.add(name, value_or_description(to_json(node), node.described()));
    }
    std::string type = node.form == Node::kList ? "list" : "tuple";
    if (node.form == Node::kDict) {
      type = node.members.empty() ? "dict" : "";
      if (node.is_subclass()) type = node.text;
      if (!has_text_keys(node)) type = "dict with int keys";
      if (!has_nameable_keys(node))
        node.describe_as("builtins.dict",
                         "a dict of tensors whose keys are not all text or all whole numbers");
      if (provenance_ == nullptr && name != "model" && is_weights(node)) unwrap(node);
    }
    if (!type.empty()) builder_.add(name, container_item(type));
    add_members(name, node);
  }

  void add_tensor(const std::string& name, Item item) {
    if (provenance_ != nullptr && provenance_->training_dtypes.contains(name))
      item = trained_in(item, provenance_->training_dtypes.at(name));
    builder_.add(name, std::move(item));
  }

  // Spells a tensor, such as a learning rate, as a value; nothing if it is large or of a rare
  // dtype.
  std::optional<std::string> spell(const Item& item) {
    constexpr int64_t kMostElements = 4096;
    const Spec& spec = *item.spec;
    const bool is_real = is_float(spec.dtype);
    const bool is_integer = spec.dtype == DType::kInt32 || spec.dtype == DType::kInt64;
    const int64_t count = volume(spec.shape);
    if (count == 0 || count > kMostElements || (!is_real && !is_integer)) return std::nullopt;
    const std::string bytes =
        builder_.sample(item, 0, count, is_real ? DType::kFloat64 : spec.dtype);
    const char* at = bytes.data();
    const auto take = [&](auto number) {
      std::memcpy(&number, std::exchange(at, at + sizeof number), sizeof number);
      return number;
    };
    const std::string numbers = nested_list({spec.shape.begin(), spec.shape.size()}, [&] {
      if (is_real) return Node::real(take(0.0)).text;
      return std::to_string(spec.dtype == DType::kInt32 ? take(int32_t{}) : take(int64_t{}));
    });
    return tagged("$torch", fmt::format(R"(["tensor",{},{{"$torch":["dtype","{}"]}}])", numbers,
                                        name_of(spec.dtype)));
  }

  Item settings_of(const Node& settings) {
    std::string described(settings.described());
    std::string json = to_json(settings, [&](const Item& item) {
      const auto spelled = spell(item);
      if (!spelled) described = to_string(*item.spec) + " among an optimizer's settings";
      return spelled.value_or("null");
    });
    return value_or_description(std::move(json), described);
  }

  std::string label_of(const Key& key) const {
    if (!key.is_text) return std::string(kUnnamedPrefix) + key.text;
    // Where an optimizer spans several models, Shardkeep's labels have the model's key.
    const bool qualified = provenance_ != nullptr && key.text.find('/') != std::string::npos;
    return qualified ? key.text : escape_key(key.text);
  }

  void add_optimizer(const std::string& name, Optimizer optimizer) {
    builder_.add(name, container_item(std::string(kOptimizerType) + ":"));
    std::vector<Key*> named;
    Node sizes{Node::kList};
    int64_t position = 0;
    for (Optimizer::Group& group : optimizer.groups) {
      sizes.add({}, Node::value(std::to_string(group.parameters.size())));
      for (Optimizer::Parameter& parameter : group.parameters) {
        if (parameter.key.is_text) named.push_back(&parameter.key);
        // Very old releases of PyTorch numbered parameters by their addresses.
        if (!parameter.key.is_text) parameter.key = Key::number(position);
        ++position;
      }
    }
    if (provenance_ == nullptr) unwrap(named, !has_own_module_);
    if (std::ssize(named) < position) {
      builder_.add(name_below(name, kPositionsPart), value_item(to_json(sizes)));
      builder_.note(
          std::string(top_level_key(name)),
          fmt::format("the files do not say to which parameters the state of {} belongs ({} of "
                      "{}). It is kept by position, as {}, and loads by position, so the "
                      "optimizer must have the parameters in the order that it had",
                      quote(name), position - std::ssize(named), position,
                      quote(name_below(name, std::string(kUnnamedPrefix) + "<N>"))));
    }
    for (size_t number = 0; number < optimizer.groups.size(); ++number) {
      Optimizer::Group& group = optimizer.groups[number];
      const Item settings = settings_of(group.settings);
      if (group.parameters.empty()) {
        builder_.add(fmt::format("{}/{}{}", name, kEmptyGroupPrefix, number), settings);
      }
      for (auto& [key, opt_states] : group.parameters) {
        const std::string prefix = name_below(name, label_of(key));
        builder_.add(name_below(prefix, kSettingsPart), settings);
        add_members(prefix, opt_states);
      }
    }
    if (!optimizer.extras.members.empty()) add(name_below(name, kExtrasPart), optimizer.extras);
  }

  CheckpointBuilder& builder_;
  const Provenance* provenance_;
  bool has_own_module_ = false;
};

// Renames the first member that `suits`, unless the name is taken. Lightning keeps lists of one.
void respell(CheckpointBuilder& builder, Node& root, const std::string& name,
             const std::function<bool(const std::string&, const Node&)>& suits) {
  if (root.find(name) != nullptr) return;
  Member* found = nullptr;
  for (Member& member : root.members) {
    const bool listed = member.node.form == Node::kList && member.node.members.size() == 1;
    if (!suits(member.key.text, listed ? member.node.members[0].node : member.node)) continue;
    if (found != nullptr) return;
    found = &member;
  }
  if (found == nullptr) return;
  std::string spelling = escape_key(found->key.text);
  if (found->node.form == Node::kList) {
    Node only = std::move(found->node.members[0].node);
    found->node = std::move(only);
    spelling += "/0";
  }
  found->key = {name};
  builder.checkpoint().spellings.emplace_back(name, spelling);
}

auto dict_named(std::vector<std::string_view> keys) {
  return [keys = std::move(keys)](const std::string& key, const Node& node) {
    return node.form == Node::kDict && std::ranges::find(keys, key) != keys.end();
  };
}

// Some trainers put a model's own keys at the top level, beside the rest.
void gather_loose_weights(Node& root) {
  const auto is_dotted = [](const Member& member) {
    return member.node.is_one_tensor() && member.key.text.find('.') != std::string::npos;
  };
  if (root.find("model") != nullptr || std::ranges::none_of(root.members, is_dotted)) return;
  Node gathered;
  gathered.add({"model"}, {});
  for (auto& [key, node] : root.members) {
    const bool own = node.is_one_tensor() || key.text.ends_with("_extra_state") ||
                     (key.text.find('.') != std::string::npos && node.has_tensors());
    (own ? gathered.members[0].node : gathered).add(key, std::move(node));
  }
  root = std::move(gathered);
}

}  // namespace

std::string unwrapped(std::string key) {
  for (const std::string_view wrapper :
       {"._orig_mod.", "._fsdp_wrapped_module.", "._checkpoint_wrapped_module."}) {
    key.insert(0, ".");
    for (size_t at = key.find(wrapper); at != std::string::npos; at = key.find(wrapper)) {
      key.erase(at, wrapper.size() - 1);
    }
    key.erase(0, 1);
  }
  return key;
}

Node flattened(Node weights) {
  Node flat{weights.form, weights.text};
  for (auto& [key, node] : weights.members) {
    if (node.form != Node::kDict || node.is_subclass() || key.text.ends_with("_extra_state") ||
        node.find(kClassKey) != nullptr || !(node.members.empty() || node.has_tensors())) {
      flat.add(key, std::move(node));
      continue;
    }
    for (auto& [inner, leaf] : flattened(std::move(node)).members)
      flat.add({key.text + "." + inner.text}, std::move(leaf));
  }
  return flat;
}

std::string Provenance::encode() const {
  Json dtypes = Json::object();
  for (const auto& [name, dtype] : training_dtypes) dtypes[name] = name_of(dtype);
  return Json{{"step", step ? Json(*step) : Json()},
              {"whole_dicts", whole_dicts},
              {"optimizers", optimizers},
              {"training_dtypes", dtypes}}
      .dump();
}

Provenance Provenance::decode(std::string_view text) {
  Provenance provenance;
  interpreting("Shardkeep's notes", [&] {
    const Json json = parse_json(text);
    if (!json.at("step").is_null()) provenance.step = json_int(json.at("step"));
    json.at("whole_dicts").get_to(provenance.whole_dicts);
    json.at("optimizers").get_to(provenance.optimizers);
    for (const auto& [name, dtype] : json.at("training_dtypes").items()) {
      provenance.training_dtypes.emplace(name, parse_dtype(dtype.get<std::string>()));
    }
  });
  return provenance;
}

void add_state(CheckpointBuilder& builder, Node root, const Provenance& provenance) {
  builder.checkpoint().step = provenance.step;
  Namer(builder, &provenance).add_root(std::move(root));
}

void add_state(CheckpointBuilder& builder, Node root) {
  if (is_weights(root)) root = under("model", std::move(root));
  if (Optimizer::is_one(root)) root = under("optimizer", std::move(root));
  if (root.form != Node::kDict || root.is_subclass()) root = under("data", std::move(root));
  respell(builder, root, "model",
          dict_named({"state_dict", "model_state_dict", "model_state", "module"}));
  respell(builder, root, "optimizer",
          [](const std::string&, const Node& node) { return Optimizer::is_one(node); });
  respell(builder, root, "scheduler",
          dict_named({"lr_scheduler", "lr_schedulers", "sched", "scheduler_state_dict",
                      "lr_scheduler_state_dict"}));
  gather_loose_weights(root);
  std::optional<int64_t>& step = builder.checkpoint().step;
  for (const std::string_view key : {"global_step", "global_steps", "step", "iteration"}) {
    if (const Node* found = step ? nullptr : root.find(key)) step = found->integer();
  }
  // torchtitan keeps its step one level down.
  if (const Node* progress = step ? nullptr : root.find("train_state")) {
    if (const Node* found = progress->find("step")) step = found->integer();
  }
  Namer(builder, nullptr).add_root(std::move(root));
}

}  // namespace shardkeep::tree
