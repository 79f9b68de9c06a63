// Puts the parameters and their optimizer state together from ZeRO's partitions.
#include "formats/deepspeed/experts.h"
#include "formats/deepspeed/flat.h"
#include "formats/deepspeed/partitions.h"
#include "formats/deepspeed/training.h"
#include "formats/torch/unpickler.h"
#include "tensor/items.h"
#include "tensor/names.h"

namespace shardkeep::deepspeed {
namespace {

using pickle::Object;
using tree::Node;

constexpr int64_t kSample = 256;

class ZeroReader {
 public:
  ZeroReader(CheckpointBuilder& builder, const Partitions& partitions, const Model& model)
      : builder_(builder), partitions_(partitions), model_(model) {}

  Training read() && {
    const torch::Archive& first = partitions_.archive(0);
    training_.wrapper = wrapper_state(builder_, first, partitions_.state(0));
    training_.optimizer.groups = groups_in(builder_, first, partitions_.param_groups());
    const auto numbers = group_numbers(partitions_.param_groups());
    const std::vector<std::vector<Shaped>>& groups = model_.groups;
    if (groups.size() != partitions_.group_count()) {
      fail(Fault::kDamaged, "the model file has {}, but the optimizer files have {}",
           count_of(std::ssize(groups), "flat group"), partitions_.group_count());
    }
    if (partitions_.param_groups().is_none()) {
      builder_.note("optimizer",
                    "an elastic checkpoint of DeepSpeed has no learning rates or other settings "
                    "of the optimizer, so it keeps those that it was made with");
    }
    for (size_t flat = 0; flat < groups.size(); ++flat) {
      const auto number = numbers.find(static_cast<int64_t>(flat));
      auto& all = training_.optimizer.groups;
      if (number == numbers.end() && (all.empty() || !numbers.empty())) all.emplace_back();
      for (const Holders& holders : holders_for(flat, groups[flat])) {
        add(flat, holders, number == numbers.end() ? all.back() : all[number->second]);
      }
    }
    check_distinct();
    return std::move(training_);
  }

 private:
  const Object& fragments(size_t rank, size_t flat) const {
    const Object& all = partitions_.state(rank)["param_slice_mappings"];
    return all.is_sequence() && flat < all.elements().size() ? all.element(flat) : Object::none();
  }

  FlatLayout layout_of(size_t flat, const Holders& holders) const {
    const int64_t ranks = std::ssize(holders.ranks);
    if (partitions_.is_stage3()) return FlatLayout::sliced(holders.parameters, ranks);
    Dims gaps;
    if (const Object& all = partitions_.state(0)["param_alignment_paddings"]; !all.is_none()) {
      for (const Object* gap : all.element(flat).elements()) gaps.push_back(gap->integer());
    }
    return FlatLayout::joined(holders.parameters, ranks, gaps);
  }

  std::vector<Item> masters_of(size_t flat, const Holders& holders,
                               const FlatLayout& layout) const {
    std::vector<torch::View> views;
    views.reserve(holders.ranks.size());
    for (const size_t rank : holders.ranks) views.push_back(partitions_.master(rank, flat));
    if (const auto misfit = layout.find_misfit(views)) {
      fail(Fault::kDamaged,
           "{} has {} of shape {} for flat group {}, where the parameters call for up to {} "
           "elements: it is another rank's, or from another save",
           partitions_.describe(holders.ranks[*misfit]), name_of(views[*misfit].dtype),
           to_string(views[*misfit].shape), flat, layout.partition_size());
    }
    return layout.items(std::move(views));
  }

  // Whether the partitions give the weights that the model files have.
  bool agrees(size_t flat, const Holders& holders) const {
    const std::vector<Item> masters = masters_of(flat, holders, layout_of(flat, holders));
    for (size_t i = 0; i < masters.size(); ++i) {
      if (!model_.agrees(builder_, holders.parameters[i].name, masters[i])) return false;
    }
    return true;
  }

  std::vector<Holders> holders_for(size_t flat, const std::vector<Shaped>& group) const {
    const int64_t size = expert_parallel_size(model_, group, partitions_.count(flat));
    const Object& config = model_.root()["ds_config"];
    if (size == 1 || size == model_.ranks || !config.members().empty()) {
      return holders_of(model_, group, size,
                        config["use_data_before_expert_parallelism"].is_true());
    }
    // DeepSpeed keeps only the path of a config that was given as a file, so both orders are tried.
    for (const bool data_first : {false, true}) {
      std::vector<Holders> all = holders_of(model_, group, size, data_first);
      bool suits = false;
      passes([&] {
        suits = std::ranges::all_of(all, [&](const Holders& h) { return agrees(flat, h); });
      });
      if (suits) return all;
    }
    fail(Fault::kDamaged,
         "in no order of the ranks does flat group {} agree with the experts' files", flat);
  }

  // Checks that no two ranks' files have changed places. A rank's fragments say where in the group
  // it is, but they are wrong with round_robin_gradients. So only fragments that fit another rank
  // exactly count as damage.
  void check_places(size_t flat, const Holders& holders, const FlatLayout& layout) const {
    if (partitions_.is_stage3() || holders.ranks.size() != partitions_.size()) return;

    std::unordered_map<std::string_view, size_t> numbers;
    for (const Shaped& parameter : holders.parameters)
      numbers.emplace(parameter.spelling, numbers.size());
    const auto suits = [&](size_t rank, size_t place) {
      const Object::Items all = fragments(rank, flat).members();
      const int64_t begin = static_cast<int64_t>(place) * layout.partition_size();
      for (size_t i = 0; i + 1 < all.size(); i += 2) {
        const auto number = numbers.find(all[i]->text);
        if (number == numbers.end()) return false;
        const int64_t start = layout.start(number->second) - begin;
        const int64_t end = start + volume(holders.parameters[number->second].shape);
        const Object& fragment = *all[i + 1];
        if (fragment["start"].number != std::max<int64_t>(start, 0) ||
            fragment["numel"].number !=
                std::min(end, layout.partition_size()) - std::max<int64_t>(start, 0)) {
          return false;
        }
      }
      return true;
    };
    for (size_t rank = 0; rank < partitions_.size(); ++rank) {
      for (size_t other = 0; other < partitions_.size() && (other > 0 || !suits(rank, rank));
           ++other) {
        if (!suits(rank, other)) continue;
        if (model_.may_be_round_robin() && agrees(flat, holders)) return;
        fail(Fault::kDamaged, "{} holds the partition of rank {}", partitions_.describe(rank),
             other);
      }
    }
  }

  // Fails if one rank's file is a copy of another's. Equal files are fine only if they hold padding
  // or the like, which has few distinct values.
  void check_distinct() const {
    std::unordered_map<uint64_t, size_t> seen;
    for (size_t rank = 0; rank < partitions_.size() && partitions_.group_count() > 0; ++rank) {
      const auto [other, added] = seen.emplace(partitions_.archive(rank).fingerprint(), rank);
      if (added || other->first == 0 || !model_.root()["num_experts"].is_none()) continue;
      const torch::View view = partitions_.master(rank, 0);
      const std::string bytes = builder_.sample(view.item(), 0, kSample, view.dtype);
      std::set<std::string_view> values;
      const auto item = static_cast<size_t>(size_of(view.dtype));
      for (size_t at = 0; at < bytes.size(); at += item)
        values.insert(std::string_view(bytes).substr(at, item));
      if (values.size() < 8) continue;
      fail(Fault::kDamaged, "{} is a copy of that of rank {}", partitions_.describe(rank),
           other->second);
    }
  }

  // Reads optimizer state that is one number for the whole group. All ranks must agree on the step.
  Node scalar(size_t flat, const Holders& holders, std::string_view key) const {
    const auto node_on = [&](size_t rank) {
      return torch::Unpickler(partitions_.archive(rank), builder_)
          .node(partitions_.opt_states(rank, flat)[key]);
    };
    const auto content = [&](const Node& node) {
      return to_json(
          node, [&](const Item& item) { return builder_.sample(item, 0, 1, item.spec->dtype); });
    };
    Node first = node_on(holders.ranks[0]);
    const std::string expected = key == "step" ? content(first) : "";
    for (const size_t rank : holders.ranks) {
      if (key != "step" || content(node_on(rank)) == expected) continue;
      fail(Fault::kDamaged, "{} is from another step than that of rank {}",
           partitions_.describe(rank), holders.ranks[0]);
    }
    return first;
  }

  // Returns each parameter's optimizer state `key`; none if it is not laid out as the weights are.
  std::vector<Node> opt_state(size_t flat, const Holders& holders, const FlatLayout& layout,
                              std::string_view key, bool is_muon) const {
    std::vector<torch::View> views;
    for (const size_t rank : holders.ranks) {
      const Object* held = partitions_.opt_states(rank, flat).find(key);
      if (held == nullptr) {
        fail(Fault::kDamaged, "{} lacks the optimizer state {}, so it is from another save",
             partitions_.describe(rank), quote(key));
      }
      if (const auto view = partitions_.archive(rank).view(*held)) views.push_back(*view);
    }
    std::vector<Node> nodes;
    if (key == "step" || views.empty() || views[0].shape.empty()) {
      const Node shared = scalar(flat, holders, key);
      if (shared.form != Node::kTensor && shared.has_tensors()) return nodes;
      nodes.assign(holders.parameters.size(), shared);
      for (Node& node : nodes) {
        if (node.form == Node::kTensor) node.item = untied(node.item);
      }
    } else if (views.size() == holders.ranks.size()) {
      std::vector<Item> items;
      if (is_muon && key == "momentum_buffer") items = layout.unsplit_items(views);
      if (items.empty() && !layout.find_misfit(views)) items = layout.items(std::move(views));
      for (Item& item : items) nodes.push_back(Node::tensor(std::move(item)));
    }
    return nodes;
  }

  void add(size_t flat, const Holders& holders, tree::Optimizer::Group& group) {
    const FlatLayout layout = layout_of(flat, holders);
    check_places(flat, holders, layout);
    const std::vector<Item> masters = masters_of(flat, holders, layout);
    const size_t first = group.parameters.size();
    for (size_t i = 0; i < masters.size(); ++i) {
      training_.masters.emplace_back(holders.parameters[i].name, masters[i]);
      group.parameters.push_back({{holders.parameters[i].name}, {}});
    }
    const Object& opt_states = partitions_.opt_states(holders.ranks[0], flat);
    for (const size_t rank : holders.ranks) {
      if (partitions_.opt_states(rank, flat).members().size() == opt_states.members().size())
        continue;
      fail(Fault::kDamaged,
           "{} has other optimizer state than that of rank {}, so it is from another save",
           partitions_.describe(rank), holders.ranks[0]);
    }
    const bool is_muon = group.settings.find("use_muon") != nullptr;
    opt_states.for_each_member([&](const Object& key, const Object&) {
      std::vector<Node> nodes = opt_state(flat, holders, layout, key.string(), is_muon);
      if (nodes.size() != masters.size()) {
        std::vector<std::string> names;
        names.reserve(holders.parameters.size());
        for (const Shaped& parameter : holders.parameters)
          names.push_back(
              fmt::format("optimizer/{}/{}", escape_key(parameter.name), escape_key(key.text)));
        builder_.note_unread(
            "optimizer",
            fmt::format("the optimizer state {} of flat group {} is left out, as it "
                        "is not laid out as the parameters are",
                        quote(key.text), flat),
            names);
      }
      for (size_t i = 0; i < nodes.size(); ++i) {
        group.parameters[first + i].opt_states.add({std::string(key.text)}, std::move(nodes[i]));
      }
    });
    // Some fused optimizers count steps by group.
    const Node* step = group.settings.find("step");
    if (step == nullptr) step = training_.wrapper.find("base_optimizer_state_step");
    if (step == nullptr || !step->integer() || opt_states.members().empty() ||
        opt_states.find("step") != nullptr)
      return;
    for (size_t i = first; i < group.parameters.size(); ++i)
      group.parameters[i].opt_states.add({"step"}, *step);
  }

  CheckpointBuilder& builder_;
  const Partitions& partitions_;
  const Model& model_;
  Training training_;
};

}  // namespace

Training read_zero(CheckpointBuilder& builder, const Partitions& partitions, const Model& model) {
  return reading(builder.checkpoint().path,
                 [&] { return ZeroReader(builder, partitions, model).read(); });
}

}  // namespace shardkeep::deepspeed
