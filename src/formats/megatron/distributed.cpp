// Reads Megatron-Core's torch_dist: a DCP folder in which layers are stacked.
#include <cmath>

#include "formats/dcp/folder.h"
#include "formats/megatron/buffer_layout.h"
#include "formats/megatron/folder.h"
#include "formats/megatron/groups.h"
#include "formats/megatron/stacks.h"
#include "formats/torch/file.h"
#include "formats/tree/naming.h"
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

// Whether the last values of the two differ by less than rounding to 8 bits would make them.
bool is_near(CheckpointBuilder& builder, const Item& master, const Item& weight) {
  if (!is_float(master.spec->dtype) || !is_float(weight.spec->dtype)) return false;
  const auto end_of = [&](const Item& item) {
    const int64_t size = volume(item.spec->shape);
    std::vector<float> values(static_cast<size_t>(std::min<int64_t>(size, 256)));
    const std::string bytes =
        builder.sample(item, size - std::ssize(values), std::ssize(values), DType::kFloat32);
    std::ranges::copy(bytes, reinterpret_cast<char*>(values.data()));
    return values;
  };
  const std::vector<float> masters = end_of(master);
  const std::vector<float> weights = end_of(weight);
  double difference = 0;
  double total = 0;
  for (size_t at = 0; at < masters.size(); ++at) {
    difference += std::abs(masters[at] - weights[at]);
    total += std::abs(masters[at]);
  }
  return !(difference > (total / 3) + 1e-5);
}

class DistributedReader {
 public:
  // `order` is a live model's, if there is one.
  DistributedReader(const std::shared_ptr<Store>& store, const std::string& folder,
                    std::optional<RegistrationOrder> order = {})
      : store_(store),
        builder_(store, "megatron", folder),
        folder_(folder),
        order_(std::move(order)) {}

  Checkpoint read() && {
    for (auto& [key, node] : dcp::read_folder(builder_, folder_).root.members)
      sort(key.text, std::move(node));
    if (!common_) {
      common_ = torch::read_state(builder_, builder_.add_file(join_path(folder_, "common.pt"),
                                                              "the state that is not sharded"));
    }
    Node rest = std::move(*common_);
    take_whole_model(builder_.checkpoint(), rest);
    if (auto common = rest.take("optimizer")) settings_.add({}, std::move(*common));
    reading(folder_, [&] {
      std::optional<Node> optimizer = read_optimizer();
      Node root = tree::under("model", std::move(weights_));
      if (optimizer) root.add({"optimizer"}, std::move(*optimizer));
      if (!objects_.members.empty()) root.add({kOwnKey}, std::move(objects_));
      for (auto& [key, node] : rest.members) {
        if (root.find(key.text) == nullptr) root.add(key, std::move(node));
      }
      tree::add_state(builder_, std::move(root));
      unstack_all(builder_);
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
      add_to_buffers(key, std::move(node));
    } else if (node.form == Node::kTensor) {
      weights_.add({key}, std::move(node));
    } else if (name.find("_extra_state") == std::string_view::npos) {
      objects_.add({key}, std::move(node));
    }
  }

  // An object's key ends as in ".grad_scaler/shard_0_1", and a list has the object.
  void add_to_buffers(const std::string& key, Node node) {
    if (node.form == Node::kTensor) {
      if (!buffers_.add_bucket(key, node.item))
        why_ = fmt::format("{} is in a layout that is not known", quote(key));
      return;
    }
    const size_t dot = key.rfind('.', key.find('/')) + 1;
    const std::string part = key.substr(dot, key.find('/') - dot);
    for (auto& [position, object] : node.members)
      part == "param_state" ? buffers_.add_gathered(object)
                            : void(settings_.add({part}, std::move(object)));
  }

  void name_buffers() {
    std::vector<Entry> stacks;
    stacks.reserve(weights_.members.size());
    for (const auto& [key, node] : weights_.members)
      stacks.push_back({"model/" + escape_key(key.text), node.item});
    std::vector<NamedWeight> weights;
    std::vector<std::string> names;
    weights_ = {};
    for (const Entry& entry : unstacked_entries(builder_, stacks)) {
      names.push_back(unescape_key(entry.name.substr(entry.name.find('/') + 1)));
      weights.push_back({names.back(), entry.item});
      weights_.add({names.back()}, Node::tensor(entry.item));
    }
    const auto states = states_in_buffers(
        builder_, buffers_, weights, order_.value_or(RegistrationOrder::by_guide(names)), why_);
    for (size_t at = 0; states && at < states->size(); ++at) {
      for (const auto& [state, item] : (*states)[at])
        opt_states_[names[at]].add({state}, Node::tensor(item));
    }
    if (states || order_) return;
    if (why_.find("equal values") != std::string::npos)
      why_ += ". A load into the live Megatron model can tell";
    builder_.checkpoint().open_in_order = [store = store_, folder = folder_](const auto& trained) {
      return DistributedReader(store, folder, RegistrationOrder(trained, true)).read();
    };
  }

  void shape_like_weights() {
    std::unordered_map<std::string, Node*> weights;
    for (auto& [key, node] : weights_.members) weights[key.text] = &node;
    for (auto& [name, opt_states] : opt_states_) {
      for (auto& [key, opt_state] : opt_states.members) {
        const auto item = weights.contains(name)
                              ? unblocked(opt_state.item, weights[name]->item.spec->shape)
                              : std::nullopt;
        if (!item)
          why_ = fmt::format("the {} of {} is not laid out as a weight is", printable(key.text),
                             quote(name));
        opt_state.item = item.value_or(opt_state.item);
      }
    }
  }

  // Puts the masters in place of the weights.
  std::optional<Node> read_optimizer() {
    shape_like_weights();
    if (why_.empty()) check_masters();
    if (!buffers_.is_empty() && !opt_states_.empty())
      why_ = "only a part of it is in the distributed optimizer's buffers";
    if (why_.empty() && !buffers_.is_empty()) name_buffers();
    if (!why_.empty()) builder_.note_unread_optimizer(why_);
    if (!why_.empty() || opt_states_.empty()) return std::nullopt;
    const SavedGroups groups(settings_);
    groups.keep_in(objects_, builder_);
    tree::Optimizer optimizer = groups.empty_optimizer();
    for (auto& [key, weight] : weights_.members) {
      const auto opt_states = opt_states_.find(key.text);
      if (opt_states == opt_states_.end()) continue;
      for (const char* spelling : kMasterKeys) {
        const auto master = opt_states->second.take(spelling);
        if (!master) continue;
        builder_.checkpoint().second_copies.push_back({key.text, master->item, weight.item});
        weight.item = trained_in(master->item, weight.item.spec->dtype);
      }
      groups.add_parameter(optimizer, key.text, std::move(opt_states->second));
    }
    return std::move(optimizer).state_dict();
  }

  // The masters must round to the weights. Weights of 8 bits are further from their masters, so
  // after the first it is enough that they are not shifted.
  void check_masters() {
    bool is_first = true;
    for (const auto& [key, weight] : weights_.members) {
      const auto opt_states = opt_states_.find(key.text);
      for (const char* spelling : kMasterKeys) {
        const Node* master =
            opt_states != opt_states_.end() ? opt_states->second.find(spelling) : nullptr;
        if (master == nullptr) continue;
        const bool is_exact =
            master->item.spec->dtype != weight.item.spec->dtype && std::exchange(is_first, false);
        if ((is_exact ? is_rounded : is_near)(builder_, master->item, weight.item)) continue;
        why_ = fmt::format(
            "its master weights are not the weights, as for {}. With "
            "--use-precision-aware-optimizer they are only remainders, and Megatron-Core 0.16 "
            "shifts them in fully_reshardable if it has padded a bucket",
            quote(key.text));
        return;
      }
    }
  }

  std::shared_ptr<Store> store_;
  CheckpointBuilder builder_;
  std::string folder_;
  std::optional<RegistrationOrder> order_;
  Node weights_;
  std::map<std::string, Node> opt_states_;  // By parameter.
  BufferCollector buffers_;
  Node settings_;  // All that may have the optimizer's groups.
  Node objects_;
  std::optional<Node> common_;
  std::string why_;  // Why the optimizer is left out, if it is.
};

}  // namespace

Checkpoint open_distributed(const std::shared_ptr<Store>& store, const std::string& folder) {
  return DistributedReader(store, folder).read();
}

}  // namespace shardkeep::megatron
