#include "formats/megatron/dist_common.h"

#include "engine/read.h"
#include "formats/megatron/groups.h"
#include "formats/tree/nesting.h"
#include "guide/subjects.h"

namespace shardkeep::megatron {
namespace {

using tree::Node;

void set_member(Node& dict, const std::string& key, Node value) {
  dict.take(key);
  dict.add({key}, std::move(value));
}

Node flag(bool value) { return Node::value(value ? "true" : "false"); }

[[noreturn]] void refuse_optimizer(const std::string& why) {
  const std::string key = "optimizer";
  Conversion::refuse_names(why, {&key, 1});
}

class GroupWriter {
 public:
  GroupWriter(const Conversion& conversion, const LoadingJob& job, Node& rest) : job_(job) {
    const Checkpoint& source = *conversion.source;
    const Guide guide(builtin_guide("megatron").value_or(GuideText()));
    const Subjects subjects(source.catalog.entries());
    const Node* own = rest.find(kOwnKey);
    const Node* saved = own != nullptr ? own->find(kGroupsKey) : nullptr;
    for (const Entry& entry : source.catalog.entries()) {
      const auto subject = subjects.of(entry);
      if (!subject || subject->before != "optimizer/") continue;
      if (subject->after == "/step") count(source, entry);
      if (subject->after.substr(1) == tree::kSettingsPart && saved == nullptr)
        add(tree::from_json(entry.item.json()), !!guide.find({Verb::kExperts}, subject->parameter));
    }
    if (saved != nullptr) add_saved(*saved);
    if (!step_) refuse_optimizer("the optimizer has made no step, and Megatron cannot load that");
    if (const Node* optimizer = rest.find("optimizer")) {
      const Node* extras = optimizer->find(tree::kExtrasPart);
      if (const Node* scaler = extras != nullptr ? extras->find(kScalerKey) : nullptr)
        scaler_ = *scaler;
    }
  }

  Node state() const {
    if (groups_[1].empty()) return state_of(false);
    Node chain;
    for (const int number : {0, 1}) chain.add(tree::Key::number(number), state_of(number == 1));
    return chain;
  }

 private:
  // Megatron has one step for all parameters.
  void count(const Checkpoint& source, const Entry& entry) {
    double step = 0;
    if (entry.spec().kind == Kind::kTensor && volume(entry.spec().shape) == 1) {
      read_region(source.sources, entry.name, entry.item,
                  Region::of(Box::whole(entry.spec().shape)), DType::kFloat64,
                  reinterpret_cast<std::byte*>(&step));
    } else if (entry.spec().kind == Kind::kValue) {
      step = std::strtod(entry.item.json().c_str(), nullptr);
    }
    if (step_.value_or(step) != step || !(step >= 0 && step < 0x1p53))
      refuse_optimizer(quote(entry.name) + " differs from the other parameters' step");
    step_ = step;
  }

  void add(Node group, bool is_expert) {
    if (group.find("wd_mult") == nullptr) {
      refuse_optimizer(
          "the optimizer is not Megatron's, whose loader looks groups up by settings that it "
          "lacks. sk.load gives its state to a live Megatron job");
    }
    is_expert = is_expert && job_.has_expert_optimizer;
    group.take("step");
    set_member(group, kExpertFlag, flag(is_expert));
    std::vector<Node>& groups = groups_.at(is_expert ? 1 : 0);
    const auto is_same = [json = to_json(group)](const Node& other) {
      return to_json(other) == json;
    };
    if (std::ranges::none_of(groups, is_same)) groups.push_back(std::move(group));
  }

  // If the experts had no groups of their own, any may be theirs.
  void add_saved(const Node& saved) {
    const auto is_expert = [](const tree::Member& group) {
      const Node* found = group.node.find(kExpertFlag);
      return found != nullptr && found->text == "true";
    };
    const bool are_apart = std::ranges::any_of(saved.members, is_expert);
    for (const tree::Member& group : saved.members) {
      add(group.node, is_expert(group));
      if (!are_apart) add(group.node, true);
    }
  }

  Node state_of(bool is_expert) const {
    const Node step = Node::value(std::to_string(static_cast<int64_t>(step_.value_or(0))));
    Node inner;
    Node groups{Node::kList};
    for (const Node& group : groups_.at(is_expert ? 1 : 0))
      groups.add({}, group).add({"step"}, step);
    inner.add({kGroupsKey}, std::move(groups));
    if (!job_.has_distributed_optimizer) inner.add({"state"}, tree::under("common_step", step));
    // An optimizer for weights in fp32 has no outer dict.
    Node state = job_.has_distributed_optimizer ? Node() : inner;
    state.add({"optimizer"}, std::move(inner));
    if (scaler_) state.add({kScalerKey}, *scaler_);
    if (job_.has_distributed_optimizer)
      state.add({"param_state_sharding_type"}, Node::string("fully_reshardable"));
    return state;
  }

  const LoadingJob& job_;
  std::array<std::vector<Node>, 2> groups_;  // Those of experts are second.
  std::optional<double> step_;
  std::optional<Node> scaler_;
};

// The values that Megatron's training code reads, as a nested state.
Node values_in(Conversion conversion) {
  const std::array<std::string, 5> wanted = {
      "scheduler/", "opt_param_scheduler/", "num_floating_point_operations_so_far/",
      fmt::format("{}/{}/", kOwnKey, kGroupsKey),
      fmt::format("optimizer/{}/{}/", tree::kExtrasPart, kScalerKey)};
  Checkpoint values = *conversion.source;
  std::vector<Entry> entries = values.catalog.entries();
  std::erase_if(entries, [&](const Entry& entry) {
    const auto has_it = [&](const std::string& start) {
      return (entry.name + "/").starts_with(start);
    };
    return std::ranges::none_of(wanted, has_it);
  });
  values.catalog = Catalog(std::move(entries));
  values.spellings.clear();
  conversion.source = &values;
  return tree::nest(conversion).root;
}

// Megatron compares a few of them with its own, and takes its position in the data from them.
std::optional<Node> arguments_in(const Checkpoint& source, bool has_optimizer) {
  constexpr std::string_view kPrefix = "args/";
  Node arguments{Node::kDict, "argparse.Namespace"};
  for (const Entry& entry : source.catalog.entries()) {
    if (!entry.name.starts_with(kPrefix) || entry.spec().kind != Kind::kValue) continue;
    const std::string key = unescape_key(entry.name.substr(kPrefix.size()));
    const std::string json = entry.item.json();
    if (key.find_first_of("/@$") == std::string::npos && json.find('{') == std::string::npos &&
        json != "null")
      arguments.add({key}, Node::value(json));
  }
  if (arguments.find("num_layers") == nullptr) return std::nullopt;
  set_member(arguments, "no_save_rng", flag(true));
  set_member(arguments, "no_save_optim", flag(!has_optimizer));
  return arguments;
}

}  // namespace

Node common_state(const Conversion& conversion, const LoadingJob& job) {
  const Checkpoint& source = *conversion.source;
  Node rest = values_in(conversion);
  Node common = tree::under("checkpoint_version", Node::real(3));
  if (source.step) common.add({"iteration"}, Node::value(std::to_string(*source.step)));
  const bool has_optimizer = std::ranges::count(top_level_keys(source.catalog), "optimizer") > 0;
  if (has_optimizer) common.add({"optimizer"}, GroupWriter(conversion, job, rest).state());
  for (const char* key : {"opt_param_scheduler", "scheduler"}) {
    const Node* scheduler = rest.find(key);
    if (scheduler != nullptr && scheduler->find("num_steps") != nullptr)
      set_member(common, "opt_param_scheduler", *scheduler);
  }
  if (auto count = rest.take("num_floating_point_operations_so_far"))
    common.add({"num_floating_point_operations_so_far"}, std::move(*count));
  if (auto arguments = arguments_in(source, has_optimizer))
    common.add({"args"}, std::move(*arguments));
  Node& metadata = common.add({"content_metadata"}, {});
  if (job.has_distributed_optimizer)
    metadata.add({"distrib_optim_sharding_type"}, Node::string("fully_reshardable"));
  metadata.add({"singleton_local_shards"}, flag(false));
  metadata.add({"chained_optim_avoid_prefix"}, flag(true));
  if (!job.stacks_layers) metadata.add({"non_homogeneous_layers"}, flag(true));
  return common;
}

}  // namespace shardkeep::megatron
