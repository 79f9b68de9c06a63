// Reads Megatron-Core's torch_dist: a DCP folder in which layers are stacked.
#include "formats/dcp/folder.h"
#include "formats/megatron/folder.h"
#include "formats/megatron/masters.h"
#include "formats/torch/file.h"
#include "formats/tree/naming.h"
#include "guide/translate.h"
#include "tensor/items.h"
#include "tensor/views.h"

namespace shardkeep::megatron {
namespace {

using tree::Node;

constexpr std::array kMasterKeys = {"fp32_param", "param"};

// Older saves keep optimizer state as [blocks along each dimension..., elements of a block].
std::optional<Item> unblocked(const Item& item, const Dims& shape) {
  const Dims& stored = item.spec->shape;
  if (stored == shape) return item;
  if (stored.size() != shape.size() + 1 || volume(stored) != volume(shape) || volume(shape) == 0)
    return std::nullopt;
  const Box grid = Box::whole(Dims(std::span(stored.begin(), shape.size())));
  Dims block = shape;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] % stored[d] != 0) return std::nullopt;
    block[d] /= stored[d];
  }
  std::vector<Patch> patches;
  for (int64_t i = 0; i < grid.volume(); ++i) {
    Dims to = index_at(grid, i);
    Item flat = item;
    for (size_t d = 0; d < shape.size(); ++d) {
      flat = unstacked(flat, to[d]);
      to[d] *= block[d];
    }
    patches.push_back({reshaped(flat, block), Box::whole(block), to});
  }
  return patchwork(item, shape, std::move(patches));
}

// The hyperparameters of all groups that are to be found in `node`.
void find_groups(const Node& node, std::vector<const Node*>& groups, const Node*& step) {
  for (const auto& [key, member] : node.members) {
    if (key.text == "common_step") step = &member;
    if (key.text != "param_groups") find_groups(member, groups, step);
    for (size_t i = 0; key.text == "param_groups" && i < member.members.size(); ++i)
      groups.push_back(&member.members[i].node);
  }
}

class DistributedReader {
 public:
  DistributedReader(const std::shared_ptr<Store>& store, const std::string& folder)
      : builder_(store, "megatron", folder), folder_(folder) {}

  Checkpoint read() && {
    for (auto& [key, node] : dcp::read_folder(builder_, folder_).root.members)
      sort(key.text, std::move(node));
    if (!common_) {
      common_ = torch::read_state(builder_, builder_.add_file(join_path(folder_, "common.pt"),
                                                              "the state that is not sharded"));
    }
    Node rest = std::move(*common_);
    Checkpoint& checkpoint = builder_.checkpoint();
    checkpoint.own_guide = builtin_guide("megatron");
    checkpoint.sizes = sizes_of(rest);
    checkpoint.sizes.erase("expert_tensor_parallel_size");  // The tensors here are whole.
    std::optional<Node> optimizer = read_optimizer(rest.take("optimizer").value_or(Node()));
    Node root = tree::under("model", std::move(weights_));
    if (optimizer) root.add({"optimizer"}, std::move(*optimizer));
    if (!objects_.members.empty()) root.add({"megatron"}, std::move(objects_));
    for (auto& [key, node] : rest.members) {
      if (root.find(key.text) == nullptr) root.add(key, std::move(node));
    }
    reading(folder_, [&] {
      tree::add_state(builder_, std::move(root));
      unstack();
    });
    return std::move(builder_).finish();
  }

 private:
  void sort(const std::string& key, Node node) {
    constexpr std::string_view kState = "optimizer.state.";
    std::string_view name = key;
    if (name.starts_with("chained_")) name.remove_prefix(name.find('.') + 1);
    if (name.starts_with("common_state/") && !node.members.empty()) {
      common_ = node.form == Node::kList ? std::move(node.members[0].node) : std::move(node);
    } else if (name.starts_with(kState) && node.form == Node::kTensor) {
      name.remove_prefix(kState.size());
      const size_t dot = name.find('.');
      opt_states_[std::string(name.substr(dot + 1))].add({std::string(name.substr(0, dot))},
                                                         std::move(node));
    } else if (name.starts_with("optimizer.")) {
      has_buckets_ = true;
    } else if (node.form == Node::kTensor) {
      weights_.add({key}, std::move(node));
    } else if (name.find("_extra_state") == std::string_view::npos) {
      objects_.add({key}, std::move(node));
    }
  }

  // Puts the masters in place of the weights.
  std::optional<Node> read_optimizer(const Node& common) {
    std::string why;
    if (has_buckets_)
      why =
          "it is in the buckets of the distributed optimizer (dp_reshardable or "
          "dp_zero_gather_scatter), which have no names. Save with "
          "--dist-ckpt-optim-fully-reshardable to have it read";
    std::unordered_map<std::string, Node*> weights;
    for (auto& [key, node] : weights_.members) weights[key.text] = &node;
    for (auto& [name, opt_states] : opt_states_) {
      for (auto& [key, opt_state] : opt_states.members) {
        const auto item = weights.contains(name)
                              ? unblocked(opt_state.item, weights[name]->item.spec->shape)
                              : std::nullopt;
        if (!item)
          why = fmt::format("the {} of {} is not laid out as a weight is", printable(key.text),
                            quote(name));
        opt_state.item = item.value_or(opt_state.item);
      }
    }
    if (why.empty() && !has_true_masters()) {
      why =
          "its master weights are not the weights, as where --use-precision-aware-optimizer keeps "
          "only their remainders";
    }
    if (!why.empty()) builder_.note_unread_optimizer(why);
    if (!why.empty() || opt_states_.empty()) return std::nullopt;
    tree::Optimizer optimizer;
    Node counter;
    optimizer.groups.push_back({shared_settings(common, counter), {}});
    for (auto& [key, weight] : weights_.members) {
      const auto opt_states = opt_states_.find(key.text);
      if (opt_states == opt_states_.end()) continue;
      for (const char* spelling : kMasterKeys) {
        const auto master = opt_states->second.take(spelling);
        if (!master) continue;
        builder_.checkpoint().second_copies.push_back({key.text, master->item, weight.item});
        weight.item = trained_in(master->item, weight.item.spec->dtype);
      }
      add_step(opt_states->second, counter);
      optimizer.groups[0].parameters.push_back({key, std::move(opt_states->second)});
    }
    return std::move(optimizer).state_dict();
  }

  // Whether the masters round to the weights. Only the first is checked: later weights may be of 8
  // bits, and further from their masters.
  bool has_true_masters() {
    for (const auto& [key, weight] : weights_.members) {
      const auto opt_states = opt_states_.find(key.text);
      for (const char* spelling : kMasterKeys) {
        const Node* master =
            opt_states != opt_states_.end() ? opt_states->second.find(spelling) : nullptr;
        if (master != nullptr && master->item.spec->dtype != weight.item.spec->dtype)
          return is_rounded(builder_, master->item, weight.item);
      }
    }
    return true;
  }

  // Returns the settings that all groups share, because nothing says which parameter is in which
  // group. Adds the step to `counter`.
  Node shared_settings(const Node& common, Node& counter) {
    std::vector<const Node*> groups;
    const Node* step = nullptr;
    find_groups(common, groups, step);
    Node settings;
    std::vector<std::string> differing;
    for (const Node* group : groups) {
      if (const Node* own = group->find("step");
          step == nullptr && own != nullptr && own->text != "null")
        step = own;
      for (const auto& [key, node] : group->members) {
        if (group != groups[0] || key.text == "params" || key.text == "step" || node.has_tensors())
          continue;
        const bool shared = std::ranges::all_of(groups, [&, &key = key,
                                                         &node = node](const Node* other) {
          const Node* theirs = other->find(key.text);
          return theirs != nullptr && !theirs->has_tensors() && to_json(*theirs) == to_json(node);
        });
        shared ? void(settings.add(key, node)) : differing.push_back(key.text);
      }
    }
    if (step != nullptr) counter.add({"step"}, *step);
    if (!differing.empty()) {
      Node& kept = objects_.add({"param_groups"}, {Node::kList});
      for (const Node* group : groups) kept.add({}, *group).take("params");
      builder_.note(
          "optimizer",
          fmt::format(
              "{} does not say which parameter is in which group, so an optimizer keeps its own "
              "{}. The saved groups are in 'megatron/param_groups'",
              quote(folder_), quote_some(differing)));
    }
    return settings;
  }

  void unstack() {
    Deriver deriver(builder_.checkpoint().sources);
    GuideWarnings none;
    const std::vector<Entry> stacks = builder_.take_entries();
    const Guide guide(builtin_guide("megatron-stacks").value_or(GuideText()));
    for (Entry& entry : translate(stacks, guide, Direction::kForward, deriver, none))
      builder_.add(std::move(entry.name), std::move(entry.item));
  }

  CheckpointBuilder builder_;
  std::string folder_;
  Node weights_;
  std::map<std::string, Node> opt_states_;  // By parameter.
  Node objects_;
  std::optional<Node> common_;
  bool has_buckets_ = false;
};

}  // namespace

Checkpoint open_distributed(const std::shared_ptr<Store>& store, const std::string& folder) {
  return DistributedReader(store, folder).read();
}

}  // namespace shardkeep::megatron
