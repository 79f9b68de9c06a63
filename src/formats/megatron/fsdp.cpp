// Reads fsdp_dtensor, the DCP folder of Megatron-FSDP. Its model's tensors are the master weights.
#include "formats/dcp/folder.h"
#include "formats/megatron/folder.h"
#include "formats/megatron/groups.h"
#include "formats/megatron/masters.h"
#include "formats/megatron/stacks.h"
#include "formats/tree/naming.h"
#include "guide/subjects.h"
#include "tensor/items.h"

namespace shardkeep::megatron {
namespace {

using tree::Node;

constexpr const char* kSettingsByName = "param_to_group_meta";

std::string without_wrappers(std::string_view name) {
  constexpr std::string_view kWrapper = "module.";
  while (name.starts_with(kWrapper)) name.remove_prefix(kWrapper.size());
  return std::string(name);
}

// The state of an optimizer, or that of each in a chain.
std::vector<const Node*> named_optimizers(const Node* node) {
  if (node == nullptr) return {};
  if (node->find(kSettingsByName) != nullptr) return {node};
  std::vector<const Node*> found;
  for (const auto& [key, member] : node->members) {
    if (member.find(kSettingsByName) != nullptr) found.push_back(&member);
  }
  return found;
}

bool is_half(const tree::Member& weight) { return weight.key.text.ends_with("_w"); }

bool is_fsdp_dtensor(const Node& root) {
  const Node* model = root.find("model");
  if (model == nullptr || model->form != Node::kDict) return false;
  const Node* arguments = root.find("args");
  const Node* format = arguments != nullptr ? arguments->find("ckpt_format") : nullptr;
  return !named_optimizers(root.find("optimizer")).empty() ||
         (format != nullptr && format->as_string() == "fsdp_dtensor") ||
         (root.find("checkpoint_version") != nullptr &&
          std::ranges::any_of(model->members, is_half));
}

void add_by_name(tree::Optimizer& optimizer, const Node& saved) {
  std::unordered_map<std::string, const Node*> settings;
  for (const auto& [key, node] : saved.find(kSettingsByName)->members) settings[key.text] = &node;
  std::map<std::string, size_t> groups;
  const Node none;
  const Node* states = saved.find("state");
  for (const auto& [key, state] : (states != nullptr ? *states : none).members) {
    // The two halves of a gated weight have its settings.
    auto own = settings.find(key.text);
    if (own == settings.end()) own = settings.find(key.text.substr(0, key.text.rfind('_')));
    Node group = own != settings.end() ? *own->second : none;
    Node opt_states = state;
    add_step(opt_states, group);
    group.take("step");
    group.take(kExpertFlag);
    const std::string label = group.has_tensors() ? key.text : to_json(group);
    const auto [number, added] = groups.try_emplace(label, optimizer.groups.size());
    if (added) optimizer.groups.push_back({std::move(group), {}});
    optimizer.groups[number->second].parameters.push_back(
        {{without_wrappers(key.text)}, std::move(opt_states)});
  }
}

bool read_fsdp_dtensor(CheckpointBuilder& builder, Node& root) {
  if (!is_fsdp_dtensor(root)) return false;
  Checkpoint& checkpoint = builder.checkpoint();
  checkpoint.format = "megatron";
  take_whole_model(checkpoint, root);
  tree::Optimizer optimizer;
  for (const Node* saved : named_optimizers(root.find("optimizer"))) add_by_name(optimizer, *saved);
  root.take("optimizer");
  if (!optimizer.groups.empty()) root.add({"optimizer"}, std::move(optimizer).state_dict());
  const auto is_set = [&](const char* flag) {
    return checkpoint.sizes.contains(flag) && checkpoint.sizes.at(flag) == 1;
  };
  std::vector<std::string> parameters;
  for (auto& [key, node] : root.find("model")->members) {
    parameters.push_back(key.text = without_wrappers(key.text));
    if (node.form == Node::kTensor && (is_set("bf16") || is_set("fp16")))
      node.item = trained_in(node.item, is_set("bf16") ? DType::kBFloat16 : DType::kFloat16);
  }
  const Guide guide(checkpoint.own_guide.value_or(GuideText()), checkpoint.sizes);
  for (const Miscount& miscount : find_miscounts(guide, parameters)) {
    fail(Fault::kDamaged,
         "in {}, {}. This format numbers each pipeline stage's layers from 0, and so loses some",
         quote(checkpoint.path), miscount.text);
  }
  reading(checkpoint.path, [&] {
    tree::add_state(builder, std::move(root));
    unstack_all(builder);
  });
  return true;
}

}  // namespace

std::optional<Checkpoint> open_dcp(const std::shared_ptr<Store>& store, const std::string& path,
                                   const FileStatus& status) {
  return dcp::open_with(store, path, status, read_fsdp_dtensor);
}

}  // namespace shardkeep::megatron
