// Writes Megatron-Core's torch_dist, with optimizer state as its format fully_reshardable has it.
#include <fmt/ranges.h>

#include "formats/dcp/folder_writer.h"
#include "formats/megatron/dist_common.h"
#include "formats/megatron/folder.h"
#include "guide/subjects.h"
#include "guide/translate.h"
#include "tensor/items.h"

namespace shardkeep::megatron {
namespace {

using tree::Node;

constexpr std::string_view kExtraState = "_extra_state";

// The tensors or objects of one key, by the numbers of their layer and expert.
struct KeyStack {
  std::map<Dims, Node> members;

  Dims shape() const {
    Dims counts = members.begin()->first;
    for (const auto& [index, node] : members) {
      for (size_t d = 0; d < std::min(index.size(), counts.size()); ++d)
        counts[d] = std::max(counts[d], index[d]);
    }
    for (int64_t& count : counts) ++count;
    return counts;
  }

  bool is_complete() const {
    const auto& [first_index, first] = *members.begin();
    return std::ssize(members) == volume(shape()) &&
           std::ranges::all_of(members, [&, &first = first, &first_index = first_index](auto& one) {
             return one.first.size() == first_index.size() &&
                    one.second.item.spec->shape == first.item.spec->shape;
           });
  }
};

// The same tensor, marked with the dtype that it is written in.
Node written_as(const Entry& entry, DType dtype) {
  const auto spec = std::make_shared<Spec>(entry.spec());
  spec->training_dtype = dtype;
  return {Node::kTensor, entry.name, {spec, entry.item.content, entry.item.key}};
}

class DistWriter {
 public:
  explicit DistWriter(const Conversion& conversion)
      : conversion_(conversion), source_(*conversion.source), subjects_(source_.catalog.entries()) {
    job_.has_distributed_optimizer = size("use_distributed_optimizer").value_or(1) != 0;
    job_.has_expert_optimizer = size("expert_model_parallel_size").value_or(1) > 1;
    job_.stacks_layers = size("stacked_layers").value_or(1) != 0;
    assign_keys();
    if (job_.stacks_layers && uneven_key()) {
      job_.stacks_layers = false;
      assign_keys();
    }
    if (const auto key = uneven_key())
      fail(Fault::kInvalid, "the experts of {} are not all alike, or some are missing",
           quote(*key));
  }

  void write() const {
    FolderOutput folder_output(conversion_);
    conversion_.warn_of_buffers(source_.catalog.entries());
    const Node common = common_state(conversion_, job_);
    dcp::FolderWriter folder(
        conversion_, [](const Spec& spec) { return spec.training_dtype.value_or(spec.dtype); });
    for (const auto& [key, stack] : tensors_) {
      const Dims shape = stack.shape();
      for (const auto& [index, node] : stack.members)
        folder.add_tensor({{key}}, node, shape, index);
    }
    for (const auto& [key, stack] : objects_) {
      const Dims shape = stack.shape();
      for (const auto& [index, node] : stack.members) {
        Node list{Node::kList};
        list.add({}, node);
        folder.add_value({{index.empty() ? key + "/shard_0_1"
                                         : fmt::format("{}/shard_{}_{}", key, fmt::join(index, "."),
                                                       fmt::join(shape, "."))}},
                         list);
      }
    }
    const std::string inner = iteration_folder(step_of(source_)) + "/";
    folder.add_to(folder_output, inner, "");
    folder_output.add(torch::archive_file(conversion_, inner + "common.pt", common,
                                          [](const Spec& spec) { return spec.dtype; }));
    folder_output.add(inner + "metadata.json",
                      R"({"sharded_backend": "torch_dist", "sharded_backend_version": 1, )"
                      R"("common_backend": "torch", "common_backend_version": 1})");
    publish(conversion_, folder_output);
    tell_how_to_start(common);
  }

 private:
  std::optional<int64_t> size(const std::string& name) const {
    const auto found = source_.sizes.find(name);
    return found == source_.sizes.end() ? std::nullopt : std::optional(found->second);
  }

  std::optional<std::string> uneven_key() const {
    for (const auto& [key, stack] : tensors_) {
      if (!stack.is_complete()) return key;
    }
    return std::nullopt;
  }

  void assign_keys() {
    tensors_.clear();
    objects_.clear();
    keys_ = Guide(builtin_guide("megatron-keys").value_or(GuideText()), {},
                  {{"stacked_layers", job_.stacks_layers ? 1 : 0}}, subjects_.parameters());
    std::vector<std::string> weights;
    for (const Entry& entry : source_.catalog.entries()) {
      const auto subject = subjects_.of(entry);
      if (!subject || (source_.guide && source_.guide->owner_of(subject->parameter))) continue;
      if (subject->before == "optimizer/") add_state(entry, *subject);
      if (subject->before != "model/") continue;
      if (subject->parameter.find(kExtraState) != std::string::npos) {
        add_object(entry, subject->parameter);
      } else if (entry.spec().kind == Kind::kTensor) {
        add_weight(entry, subject->parameter);
        weights.push_back(subject->parameter);
      }
    }
    if (weights.empty()) conversion_.refuse_lack_of_weights();
    if (objects_.empty()) add_empty_objects(weights);
  }

  void add(std::map<std::string, KeyStack>& stacks, const std::string& prefix,
           const std::string& parameter, Node node) const {
    const auto [key, index] = renamed(keys_, {unescape_key(parameter), {}});
    stacks[prefix + key].members.emplace(index, std::move(node));
  }

  void add_weight(const Entry& entry, const std::string& parameter) {
    if (const Rule* rule = keys_.layout_of(parameter))
      fail(Fault::kInvalid, "{} cannot be written, as {}", quote(entry.name), refusal_by(*rule));
    const DType dtype = conversion_.weight_dtype_of(entry.spec());
    add(tensors_, "", parameter, written_as(entry, dtype));
    if (source_.catalog.find("optimizer/" + parameter + "/param_group") == nullptr) return;
    if (job_.has_distributed_optimizer || dtype != DType::kFloat32) {
      add(tensors_,
          job_.has_distributed_optimizer ? "optimizer.state.param." : "optimizer.state.fp32_param.",
          parameter, written_as(entry, DType::kFloat32));
    }
  }

  void add_state(const Entry& entry, const Subject& subject) {
    if (subjects_.relation(subject, entry.spec()) == Subjects::kApart) return;
    const Dims* shape = subjects_.shape_of(subject.parameter);
    if (shape == nullptr || *shape != entry.spec().shape) {
      const std::string key = "optimizer";
      Conversion::refuse_names(quote(entry.name) + " is not shaped like any weight of the model",
                               {&key, 1});
    }
    add(tensors_, fmt::format("optimizer.state.{}.", subject.after.substr(1)), subject.parameter,
        written_as(entry, DType::kFloat32));
  }

  void add_object(const Entry& entry, const std::string& parameter) {
    if (entry.spec().kind == Kind::kContainer || parameter.find('/') != std::string::npos)
      Conversion::refuse_names(quote(entry.name) + " is nested extra state", {&entry.name, 1});
    add(objects_, "", parameter,
        entry.spec().kind == Kind::kTensor ? written_as(entry, entry.spec().dtype)
                                           : Node::value(entry.item.json()));
  }

  void add_empty_objects(const std::vector<std::string>& weights) {
    const Guide modules(builtin_guide("megatron-modules").value_or(GuideText()));
    for (const std::string& weight : weights) {
      const std::string name = keys_.canonical(weight);
      for (const Rule& rule : modules.rules()) {
        if (const auto captures = rule.left[0].match(name))
          add(objects_, "", rule.right[0].fill(*captures), Node::value("null"));
      }
    }
  }

  void tell_how_to_start(const Node& common) const {
    const bool resumes = common.find("optimizer") != nullptr && step_of(source_) &&
                         common.find("opt_param_scheduler") != nullptr;
    std::string flags = resumes ? "" : " --finetune";
    if (resumes && common.find("args") == nullptr) flags = " --no-load-rng";
    if (!flags.empty()) conversion_.log(Level::kInfo, "start Megatron-LM with" + flags);
    const auto is_expert = [](const auto& key) { return key.second.shape().size() > 1; };
    if (common.find("optimizer") == nullptr ||
        !(job_.has_expert_optimizer || std::ranges::any_of(tensors_, is_expert)))
      return;
    conversion_.log(Level::kInfo,
                    fmt::format("the optimizer is for a job {} expert parallelism. For another, "
                                "pass --set expert_model_parallel_size=N",
                                job_.has_expert_optimizer ? "with" : "without"));
  }

  const Conversion& conversion_;
  const Checkpoint& source_;
  Subjects subjects_;
  LoadingJob job_;
  Guide keys_;
  std::map<std::string, KeyStack> tensors_;
  std::map<std::string, KeyStack> objects_;
};

}  // namespace

void write_distributed(const Conversion& conversion) { DistWriter(conversion).write(); }

}  // namespace shardkeep::megatron
