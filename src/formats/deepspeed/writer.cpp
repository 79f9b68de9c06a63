// Writes a universal folder, from which DeepSpeed resumes at any size and stage.
#include "formats/deepspeed/folder.h"
#include "formats/torch/pickler.h"
#include "formats/tree/nesting.h"
#include "formats/tree/optimizer.h"
#include "guide/cuts.h"
#include "guide/finder.h"

namespace shardkeep::deepspeed {
namespace {

using tree::Node;

// The first release that reads all that is written here.
constexpr std::string_view kOldestReader = "0.14.5";

constexpr size_t kLeastGroups = 1024;

Node number_node(int64_t number) { return Node::value(std::to_string(number)); }

Node shape_node(const Dims& shape) {
  Node sizes{Node::kList};
  for (const int64_t size : shape) sizes.add({}, number_node(size));
  return Node::value(tree::tagged("$torch", fmt::format(R"(["size",{}])", to_json(sizes))));
}

class UniversalWriter {
 public:
  explicit UniversalWriter(const Conversion& conversion)
      : conversion_(conversion), folder_output_(conversion), rest_(tree::nest(conversion).root) {
    model_ = rest_.take("model").value_or(Node());
    engine_ = rest_.take("deepspeed").value_or(Node());
    step_ = engine_.take("global_steps")
                .value_or(Node())
                .integer()
                .value_or(conversion.source->step.value_or(0));
    tag_ = fmt::format("global_step{}", step_);
    for (const auto& [key, node] : model_.members) {
      if (node.form == Node::kTensor) weights_.emplace(key.text, &node);
      if (key.text.find(".deepspeed_experts.") == std::string::npos) continue;
      fail(Fault::kInvalid,
           "{} has experts, and from a universal folder DeepSpeed would give every rank the first "
           "ones. Load it into the engine with sk.load, which needs no conversion",
           quote(conversion.source->path));
    }
    if (weights_.empty()) {
      conversion.refuse_lack_of_weights();
    }
  }

  void write() {
    read_optimizer();
    Node shapes{Node::kList};
    for (const tree::Optimizer::Group& group : optimizer_.groups) {
      Node& own = shapes.add({}, {});
      for (const auto& [key, opt_states] : group.parameters) {
        own.add(key, shape_node(weights_.at(key.text)->item.spec->shape));
        add_parameter(key.text, opt_states);
      }
    }
    add_file("zero/optimizer_state.pt", optimizer_state());
    add_model_files(std::move(shapes));
    // The largest first, so that none is left to be written alone.
    std::ranges::stable_sort(files_, std::greater(), &Output::size);

    folder_output_.add(files_);
    folder_output_.add("latest_universal", tag_);
    folder_output_.publish([](const std::string& name) { return name == "latest_universal"; },
                           [](const std::string&) { return false; });
  }

 private:
  void read_optimizer() {
    std::optional<Node> state = rest_.take("optimizer");
    if (!state) {
      optimizer_.groups.emplace_back();
      for (const Entry& entry : conversion_.source->catalog.entries()) {
        const auto weight = entry.name.starts_with("model/")
                                ? weights_.find(unescape_key(entry.name.substr(6)))
                                : weights_.end();
        if (weight != weights_.end() && entry.tied_to.empty() && is_float(entry.spec().dtype))
          optimizer_.groups[0].parameters.push_back({{weight->first}, {}});
      }
      conversion_.log(Level::kInfo,
                      "there is no optimizer, so load it with load_optimizer_states=False");
      return;
    }
    has_optimizer_ = true;
    if (tree::Optimizer::is_one(*state))
      optimizer_ = tree::Optimizer::from_state_dict(std::move(*state));
    if (optimizer_.groups.empty()) refuse("its 'optimizer' is not an optimizer's complete state");
    for (const tree::Optimizer::Group& group : optimizer_.groups) {
      for (const auto& [key, opt_states] : group.parameters) check_parameter(key, opt_states);
    }
  }

  [[noreturn]] void refuse(const std::string& why) const {
    fail(Fault::kInvalid,
         "{} cannot become a universal folder, as {}. For the weights alone, pass --only model",
         quote(conversion_.source->path), why);
  }

  void check_parameter(const tree::Key& key, const Node& opt_states) {
    if (!key.is_text) refuse("its optimizer does not say which parameters its state belongs to");
    const auto weight = weights_.find(key.text);
    if (weight == weights_.end())
      refuse(fmt::format("its model lacks {}, which its optimizer has", quote(key.text)));
    std::vector<std::string> names;
    for (const auto& [name, opt_state] : opt_states.members) {
      if (name.text == "step" && !first_step_) first_step_ = opt_state;
      if (name.text == "step") continue;
      if (opt_state.form != Node::kTensor ||
          opt_state.item.spec->shape != weight->second->item.spec->shape || name.text == "fp32")
        refuse(fmt::format("the {} of {} is not shaped like it", printable(name.text),
                           quote(key.text)));
      names.push_back(name.text);
    }
    std::ranges::sort(names);
    if (opt_states_.value_or(names) != names)
      refuse(fmt::format("{} has other optimizer state than the first parameter", quote(key.text)));
    opt_states_ = std::move(names);
  }

  // Returns the members that tell a tensor-parallel rank of DeepSpeed how to cut its shard.
  Node cutting_of(const std::string& name, const Dims& shape) const {
    Node notes;
    const auto& guide = conversion_.source->guide;
    if (guide && guide->find({Verb::kPad}, escape_key(name)))
      notes.add({"vocab_tensor"}, Node::value("true"));
    const Rule* rule = guide ? guide->layout_of(escape_key(name)) : nullptr;
    if (rule == nullptr || rule->verb != Verb::kSplit || shape.empty()) return notes;
    applying(*rule, name, [&] {
      const size_t dim = rule->dim_in(shape);
      notes.add({"cat_dim"}, number_node(static_cast<int64_t>(dim)));
      const Dims sections = sections_of(*rule, shape[dim]);
      if (sections.size() < 2) return;
      if (std::ranges::count(sections, sections[0]) == std::ssize(sections)) {
        notes.add({"param_n_sub_params"}, number_node(std::ssize(sections)));
        return;
      }
      Node sizes{Node::kTuple};
      for (const int64_t size : shape) sizes.add({}, number_node(size));
      sizes.members[dim].node = Node{Node::kTuple};
      for (const int64_t size : sections) sizes.members[dim].node.add({}, number_node(size));
      Node& cut =
          notes.add({"sub_param_shape"},
                    {Node::kDict, "deepspeed.checkpoint.universal_checkpoint.SubparamShape"});
      cut.add({"patterns"}, {Node::kList});
      cut.add({"shape"}, std::move(sizes));
      cut.add({"partition_dim"}, number_node(static_cast<int64_t>(dim)));
    });
    return notes;
  }

  static Dims sections_of(const Rule& rule, int64_t size) {
    if (!rule.sections.empty()) return in_proportion(size, rule.sections);
    if (!rule.heads.empty() && !rule.interleaved) return in_proportion(size, rule.heads);
    Dims sections;
    for (size_t i = 0; !rule.ranges.empty() && i < rule.ranges[0].size(); ++i)
      sections.push_back((i + 1 < rule.ranges[0].size() ? rule.ranges[0][i + 1].begin : size) -
                         rule.ranges[0][i].begin);
    return sections;
  }

  void add_file(const std::string& name, const Node& node,
                torch::ArchiveWriter::DTypeChoice dtype_of = {}) {
    files_.push_back(
        torch::archive_file(conversion_, join_path(tag_, name), node, std::move(dtype_of)));
  }

  void add_parameter(const std::string& name, const Node& opt_states) {
    const Node& weight = *weights_.at(name);
    const Node cutting = cutting_of(name, weight.item.spec->shape);
    const auto add = [&](const std::string& key, const Node& tensor) {
      for (const std::string& part : {name, key}) {
        if (part.empty() || part == "." || part == ".." ||
            part.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
          refuse(fmt::format("{} cannot be the name of a file", quote(part)));
      }
      Node content = key == "step" ? tensor : cutting;
      if (key != "step") content.add({"param"}, tensor);
      add_file(fmt::format("zero/{}/{}.pt", name, key), content, [](const Spec& spec) {
        return is_float(spec.dtype) && size_of(spec.dtype) < 4 ? DType::kFloat32 : spec.dtype;
      });
    };
    add("fp32", weight);
    for (const auto& [key, opt_state] : opt_states.members) add(key.text, opt_state);
    trained_.insert(name);
  }

  Node optimizer_state() {
    Node groups{Node::kList};
    for (size_t i = 0; has_optimizer_ && i < optimizer_.groups.size(); ++i) {
      Node& group = groups.add({}, optimizer_.groups[i].settings);
      group.add({"params"}, {Node::kList}).add({}, number_node(static_cast<int64_t>(i)));
    }
    Node state;
    // Stages 1 and 2 restore no more groups of a job than there are here, and do not say so.
    Node& padded = state.add({"param_groups"}, groups);
    while (has_optimizer_ && padded.members.size() < kLeastGroups)
      padded.add({}, {}).add({"params"}, {Node::kList});
    state.add({"ds_version"}, Node::string(kOldestReader));
    Node& opt_states = state.add({kOptStatesKey}, {Node::kList});
    for (const std::string& opt_state : opt_states_.value_or(std::vector<std::string>()))
      opt_states.add({}, Node::string(opt_state));
    // Stage 3 looks here.
    Node& inner = state.add({"optimizer_state_dict"}, {});
    inner.add({"param_groups"}, std::move(groups));
    Node& first = inner.add({"state"}, {}).add(tree::Key::number(0), {});
    if (first_step_) first.add({"step"}, *first_step_);
    // A fixed scale comes from the config. The class is never the one that a checkpoint names.
    Node scaler = engine_.take("loss_scaler").value_or(Node());
    if (const Node* dynamic = scaler.find("dynamic");
        dynamic != nullptr && dynamic->text == "true") {
      scaler.take("__class__");
      scaler.text = "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler";
      state.add({"loss_scaler"}, std::move(scaler));
      state.add({"dynamic_loss_scale"}, Node::value("true"));
    }
    return state;
  }

  void add_model_files(Node shapes) {
    Node state;
    state.add({"module"}, model_);
    state.add({"param_shapes"}, std::move(shapes));
    std::map<Identity, std::string> owners;
    for (const std::string& name : trained_)
      owners.emplace(identity_of(weights_[name]->item), name);
    Node aliases;
    std::vector<std::string> untrained;
    for (const auto& [name, weight] : weights_) {
      if (trained_.contains(name)) continue;
      const auto owner = owners.find(identity_of(weight->item));
      owner != owners.end() ? void(aliases.add({name}, Node::string(owner->second)))
                            : untrained.push_back(name);
    }
    state.add({"shared_params"}, std::move(aliases));
    state.add({"lr_scheduler"}, rest_.take("scheduler").value_or(Node::value("null")));
    state.add({"global_steps"}, number_node(step_));
    state.add({"skipped_steps"}, engine_.take("skipped_steps").value_or(number_node(0)));
    for (const char* key : {"global_samples", "data_sampler", "random_ltd"}) {
      if (auto node = engine_.take(key)) state.add({key}, std::move(*node));
    }
    state.add({"dp_world_size"}, number_node(1));
    state.add({"mp_world_size"}, number_node(1));
    state.add({"ds_version"}, Node::string(kOldestReader));
    for (auto& [key, node] : rest_.members) {
      if (state.find(key.text) != nullptr)
        refuse(fmt::format("DeepSpeed has its own use for the key {}", quote(key.text)));
      state.add(key, std::move(node));
    }
    const auto dtype_of = [&](const Spec& spec) {
      return spec.shape.empty() ? conversion_.dtype_of(spec) : conversion_.weight_dtype_of(spec);
    };
    add_file("mp_rank_00_model_states.pt", state, dtype_of);
    // Stage 3 looks for another name, and takes only the buffers from it.
    std::erase_if(state.members[0].node.members, [&](const tree::Member& member) {
      return !std::ranges::binary_search(untrained, member.key.text);
    });
    add_file("zero_pp_rank_0_mp_rank_00_model_states.pt", state, dtype_of);
    std::erase_if(untrained, [&](const std::string& name) {
      return !is_float(weights_.at(name)->item.spec->dtype);
    });
    if (untrained.empty()) return;
    conversion_.require_allowed(
        Risk::kUntrainedWeights,
        fmt::format(
            "the optimizer has no state for {}. From a universal folder, DeepSpeed restores "
            "no frozen weights, and old releases no buffers; sk.load fills an engine with all of "
            "them",
            quote_some(untrained)));
  }

  const Conversion& conversion_;
  FolderOutput folder_output_;
  Node rest_;
  Node model_;
  Node engine_;
  int64_t step_ = 0;
  std::string tag_;
  std::map<std::string, const Node*> weights_;
  tree::Optimizer optimizer_;
  bool has_optimizer_ = false;
  std::optional<std::vector<std::string>> opt_states_;
  std::optional<Node> first_step_;
  std::set<std::string> trained_;
  std::vector<Output> files_;
};

}  // namespace

void write(const Conversion& conversion) { UniversalWriter(conversion).write(); }

}  // namespace shardkeep::deepspeed
