#include "formats/tree/nesting.h"

#include <map>
#include <unordered_set>

#include "catalog/limits.h"
#include "catalog/refusals.h"
#include "formats/common/optimizer_names.h"
#include "formats/tree/optimizer.h"
#include "tensor/items.h"
#include "tensor/names.h"

namespace shardkeep::tree {
namespace {

// A name, and those below it in the order of the catalog.
struct Branch {
  std::string name;
  std::string part;
  std::optional<Item> item;
  std::vector<Branch*> children;

  bool is_leaf() const { return item && item->spec->kind != Kind::kContainer; }
  std::string_view type() const { return item ? std::string_view(item->spec->type) : ""; }
};

class Nester {
 public:
  Nester(const Conversion& conversion, Powers powers) : powers_(powers) {
    const Checkpoint& source = *conversion.source;
    provenance_.step = source.step;
    for (const Entry& entry : source.catalog.entries()) {
      if (entry.spec().kind == Kind::kContainer) branch(entry.name).item = entry.item;
      if (entry.spec().scope != Scope::kPerRank) {
        branch(entry.name).item = entry.item;
      } else if (entry.spec().kind != Kind::kContainer) {
        add_ranks(entry, source.world_size);
      }
      if (const auto dtype = entry.spec().training_dtype; dtype && !conversion.dtype) {
        provenance_.training_dtypes.emplace(entry.name, *dtype);
      }
    }
  }

  Nested finish() && {
    Node root = dict_of(root_, false);
    return {std::move(root), std::move(provenance_)};
  }

 private:
  Branch& branch(const std::string& name) {
    if (const auto found = branches_.find(name); found != branches_.end()) return found->second;
    if (std::ranges::count(name, '/') > kDeepestNesting) {
      fail(Fault::kInvalid, "{} is nested too deeply", quote(shorten(name, 60)));
    }
    const size_t slash = name.rfind('/');
    Branch& parent = slash == std::string::npos ? root_ : branch(name.substr(0, slash));
    Branch& added = branches_[name] = {name, name.substr(slash + 1), {}, {}};
    parent.children.push_back(&added);
    return added;
  }

  void add_ranks(const Entry& entry, int world_size) {
    numbered_.insert(entry.name);
    for (int rank = 0; rank < world_size; ++rank) {
      const auto item = entry.of_rank(rank);
      if (item) branch(name_below(entry.name, std::to_string(rank))).item = item;
    }
  }

  Node node_of(const Branch& branch) {
    if (branch.is_leaf()) return leaf_of(branch);
    // After a '|' comes the class of a named tuple or a subclass of dict.
    const std::string_view type = branch.type().substr(0, branch.type().find('|'));
    if (type.starts_with(kOptimizerType)) {
      if (auto optimizer = optimizer_of(branch)) {
        provenance_.optimizers.insert(branch.name);
        return std::move(*optimizer).state_dict();
      }
    }
    const bool listed = type == "list" || type == "tuple";
    Node node =
        dict_of(branch, listed || type == "dict with int keys" || numbered_.contains(branch.name));
    if (type == "OrderedDict" || type == "Counter") node.text = type;
    if (listed && is_counted(node)) node.form = type == "list" ? Node::kList : Node::kTuple;
    return node;
  }

  // Puts the members in order, and tells whether none is missing, as after --only some may be.
  static bool is_counted(Node& node) {
    std::ranges::stable_sort(node.members, {}, [](const Member& member) {
      return parse_digits(member.key.text).value_or(-1);
    });
    for (size_t i = 0; i < node.members.size(); ++i) {
      if (node.members[i].key.text != std::to_string(i)) return false;
    }
    return true;
  }

  Node leaf_of(const Branch& branch) {
    if (!branch.children.empty()) {
      fail(Fault::kInvalid, "{} cannot be nested, as there is also {}", quote(branch.name),
           quote(branch.children[0]->name));
    }
    const Item item = branch.item.value_or(Item());
    if (item.spec->kind == Kind::kTensor) {
      Node node = Node::tensor(item);
      node.text = branch.name;
      return node;
    }
    Node node = from_json(item.json());
    if (node.form == Node::kDict) provenance_.whole_dicts.insert(branch.name);
    return node;
  }

  Node dict_of(const Branch& branch, bool numbered) {
    Node node;
    for (const Branch* child : branch.children) {
      const Key number{child->part, false};
      node.add(numbered && number.is_integer() ? number : Key{unescape_key(child->part)},
               node_of(*child));
    }
    return node;
  }

  // The branches that have the settings of a group. Returns false if some optimizer state has none.
  static bool find_parameters(const Branch& branch, std::vector<const Branch*>& found) {
    if (std::ranges::count(branch.children, kSettingsPart, &Branch::part) > 0) {
      found.push_back(&branch);
      return true;
    }
    return !branch.children.empty() && std::ranges::all_of(branch.children, [&](const Branch* b) {
      return find_parameters(*b, found);
    });
  }

  static Key key_of(std::string_view label) {
    if (label.starts_with(kUnnamedPrefix)) {
      return {std::string(label.substr(kUnnamedPrefix.size())), false};
    }
    return {label.find('/') == std::string_view::npos ? unescape_key(label) : std::string(label)};
  }

  static Item settings_of(const Branch& parameter) {
    const Branch* settings = *std::ranges::find(parameter.children, kSettingsPart, &Branch::part);
    return settings->item.value_or(container_item("dict"));
  }

  // The number of each parameter's group, where the sizes of the groups are stored.
  static std::vector<std::string> labels_by_position(const Branch& optimizer, size_t count) {
    const auto found = std::ranges::find(optimizer.children, kPositionsPart, &Branch::part);
    if (found == optimizer.children.end() || !(*found)->is_leaf()) return {};
    const Item item = (*found)->item.value_or(Item());
    if (item.spec->kind != Kind::kValue) return {};
    const Node sizes = from_json(item.json());
    std::vector<std::string> labels;
    for (size_t group = 0; group < sizes.members.size(); ++group) {
      const auto size = static_cast<size_t>(sizes.members[group].node.integer().value_or(0));
      if (size > count - labels.size()) return {};
      labels.insert(labels.end(), size, std::to_string(group));
    }
    return labels;
  }

  // For each parameter, a text that those of its group share.
  static std::vector<std::string> group_labels(const Branch& optimizer,
                                               const std::vector<const Branch*>& parameters) {
    std::vector<std::string> labels = labels_by_position(optimizer, parameters.size());
    if (labels.size() == parameters.size()) return labels;
    labels.clear();
    // The parameters of a group share its settings. Where none do, equal settings must tell.
    std::map<std::pair<const Content*, int64_t>, std::string> firsts;
    for (const Branch* parameter : parameters) {
      const Item settings = settings_of(*parameter);
      labels.push_back(firsts.try_emplace({settings.content.get(), settings.key}, parameter->name)
                           .first->second);
    }
    if (firsts.size() < parameters.size()) return labels;
    std::ranges::transform(parameters, labels.begin(),
                           [](const Branch* b) { return std::string(settings_of(*b).json()); });
    return labels;
  }

  // The powers of Adam's betas are dropped, so the step must say what they did.
  void check_step(const Branch& parameter) const {
    const auto has = [&](std::string_view part) {
      return std::ranges::count(parameter.children, part, &Branch::part) > 0;
    };
    if (powers_ == Powers::kKeep || !has(kFirstPowerState) || has(kStepState)) return;
    const std::string key(top_level_key(parameter.name));
    Conversion::refuse_names(
        fmt::format("nothing tells how many steps {} has made, and PyTorch's Adam needs that",
                    quote(key)),
        {&key, 1});
  }

  // Returns nothing if only a part of it was chosen, which then is nested as it is named.
  std::optional<Optimizer> optimizer_of(const Branch& branch) {
    Optimizer optimizer;
    std::vector<const Branch*> parameters;
    std::map<int64_t, Node> empty_groups;
    for (const Branch* child : branch.children) {
      if (child->part == kExtrasPart) {
        optimizer.extras = node_of(*child);
      } else if (child->part.starts_with(kEmptyGroupPrefix)) {
        const auto number = parse_digits(child->part.substr(kEmptyGroupPrefix.size()));
        empty_groups[number.value_or(0)] = node_of(*child);
      } else if (child->part != kPositionsPart && !find_parameters(*child, parameters)) {
        return std::nullopt;
      }
    }
    if (parameters.empty()) return std::nullopt;
    const std::vector<std::string> labels = group_labels(branch, parameters);
    std::unordered_map<std::string, size_t> groups;
    auto label = labels.begin();
    for (const Branch* parameter : parameters) {
      const auto [group, added] = groups.try_emplace(*label++, groups.size());
      if (added) optimizer.groups.push_back({from_json(settings_of(*parameter).json()), {}});
      check_step(*parameter);
      Branch opt_states = *parameter;
      std::erase_if(opt_states.children, [&](const Branch* b) {
        return b->part == kSettingsPart || (powers_ == Powers::kDrop && is_power_state(b->part));
      });
      optimizer.groups[group->second].parameters.push_back(
          {key_of(std::string_view(parameter->name).substr(branch.name.size() + 1)),
           dict_of(opt_states, false)});
    }
    for (auto& [number, settings] : empty_groups) {
      const auto at = optimizer.groups.begin() + std::min(number, std::ssize(optimizer.groups));
      optimizer.groups.insert(at, {std::move(settings), {}});
    }
    return optimizer;
  }

  Powers powers_;
  Branch root_;
  std::unordered_map<std::string, Branch> branches_;
  std::unordered_set<std::string> numbered_;
  Provenance provenance_;
};

// Another program would take a description for the thing itself.
void check_descriptions(const Conversion& conversion) {
  std::string first;
  std::vector<std::string> names;
  for (const Entry& entry : conversion.source->catalog.entries()) {
    const auto description = description_in(entry);
    if (!description || (!names.empty() && description->name.starts_with(names.back() + "/")))
      continue;
    if (names.empty()) first = description->text;
    names.push_back(description->name);
  }
  if (names.empty()) return;
  conversion.require_allowed(
      Risk::kObjectsAsDicts,
      fmt::format("{}, which cannot be written back as that. It can be left out with {}", first,
                  how_to_leave_out(names, Caller::kProgram)));
}

}  // namespace

Nested nest(const Conversion& conversion, Powers powers) {
  check_descriptions(conversion);
  conversion.warn_of_buffers(conversion.source->catalog.entries());
  const std::vector<std::string> keys = top_level_keys(conversion.source->catalog);
  for (const auto& [key, spelling] : conversion.source->spellings) {
    if (std::ranges::count(keys, key) == 0 || powers == Powers::kKeep) continue;
    conversion.log(Level::kInfo,
                   fmt::format("the source's {} is written as {}; to keep it, pass --rename {}={}",
                               quote(spelling), quote(key), key, printable(spelling)));
  }
  return Nester(conversion, powers).finish();
}

}  // namespace shardkeep::tree
