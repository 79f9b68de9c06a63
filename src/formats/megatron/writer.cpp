// Writes the weights of a checkpoint as Megatron's ranks would, in its format "torch".
#include <numeric>

#include "formats/megatron/folder.h"
#include "formats/torch/pickler.h"
#include "guide/localize.h"
#include "guide/pads_and_ties.h"

namespace shardkeep::megatron {
namespace {

using tree::Node;

constexpr std::string_view kWeights = "model/";

// `path` is an escaped name with a '/' after the key of each inner dict.
void put(Node& model, std::string_view path, Node tensor) {
  Node* dict = &model;
  for (size_t end = path.find('/'); end != std::string_view::npos; end = path.find('/')) {
    const std::string key = unescape_key(path.substr(0, end));
    path.remove_prefix(end + 1);
    Node* inner = dict->find(key);
    dict = inner != nullptr ? inner : &dict->add({key}, {});
  }
  dict->add({unescape_key(path)}, std::move(tensor));
}

class Sharder {
 public:
  explicit Sharder(const Conversion& conversion)
      : conversion_(conversion),
        source_(*conversion.source),
        guide_(source_.guide ? *source_.guide : Guide()),
        deriver_(source_.sources) {
    conversion_.source = &source_;
    std::ranges::copy_if(
        source_.catalog.entries(), std::back_inserter(weights_), [](const Entry& entry) {
          return entry.name.starts_with(kWeights) && entry.spec().kind == Kind::kTensor;
        });
    GuideWarnings unheeded;
    drop(weights_, guide_, unheeded);
    if (weights_.empty()) {
      conversion.refuse_lack_of_weights();
    }
    check_counts();
    check_stages();
    Localizer localizer(weights_, guide_, deriver_);
    for (int pp = 0; pp < conversion.pp; ++pp) {
      const auto layers = layers_of(pp);
      for (int ep = 0; ep < conversion.ep; ++ep) {
        for (int tp = 0; tp < conversion.tp; ++tp)
          add_rank(localizer,
                   {{tp, conversion.tp}, {pp, conversion.pp}, {ep, conversion.ep}, layers});
      }
    }
    check_rules();
  }

  std::vector<Entry> plan() && {
    std::vector<std::string> told(weights_.size());
    for (const auto& [place, held] : ranks_) {
      for (const LocalEntry& local : held) {
        if (place.tp.rank > 0 || local.is_lent || !told[local.origin].empty()) continue;
        told[local.origin] = fmt::format("{} as {} of {}", rank_folder(place),
                                         local.entry.name.substr(kWeights.size()),
                                         to_string(local.entry.spec().shape));
      }
    }
    for (size_t at = 0; at < told.size(); ++at)
      weights_[at].add_history(told[at].empty() ? "tied, and so not written" : "to " + told[at]);
    return std::move(weights_);
  }

  void write() {
    FolderOutput folder_output(conversion_);
    conversion_.warn_of_buffers(weights_);
    const auto dtype_of = [&](const Spec& spec) { return conversion_.weight_dtype_of(spec); };
    std::vector<Output> files;
    for (const auto& [place, held] : ranks_) {
      const std::string name =
          fmt::format("{}/{}/{}", iteration_folder(step()), rank_folder(place), kRankFileName);
      files.push_back(torch::archive_file(conversion_, name, state_of(held), dtype_of));
    }
    folder_output.add(files);
    publish(conversion_, folder_output);
    if (has_experts_ && !cuts_experts_ && conversion_.tp > 1) {
      conversion_.log(Level::kInfo,
                      "the experts are not cut, so start Megatron with "
                      "--expert-tensor-parallel-size 1");
    }
    if (!step()) return;
    conversion_.log(Level::kInfo,
                    "only the weights are written, so start Megatron with --finetune, or with "
                    "--no-load-optim and --no-load-rng");
  }

 private:
  std::optional<int64_t> step() const { return step_of(source_); }

  // Returns nothing if no rule says.
  std::optional<int> stage_of(const std::string& parameter) const {
    const Rule* rule = guide_.find({Verb::kFirst, Verb::kLast}, parameter).rule;
    if (rule == nullptr && conversion_.pp > 1) return std::nullopt;
    return rule != nullptr && rule->verb == Verb::kLast ? conversion_.pp - 1 : 0;
  }

  // Each rank counts from 0, so a missing layer would move those after it.
  void check_counts() const {
    for (const Miscount& miscount : find_miscounts(guide_, Subjects(weights_).parameters())) {
      if ((miscount.verb == Verb::kLayers ? conversion_.pp : conversion_.ep) > 1)
        throw Error(Fault::kInvalid, miscount.text);
      if (std::ranges::count(source_.notes, miscount.text, &Note::text) == 0)
        conversion_.require_allowed(Risk::kPartialModel, miscount.text);
    }
  }

  void check_stages() const {
    const std::vector<int64_t>& counts = conversion_.stage_layers;
    if (!counts.empty() && std::ssize(counts) != conversion_.pp)
      fail(Fault::kInvalid, "--stage-layers has {}, but --pp is {}",
           count_of(std::ssize(counts), "number"), conversion_.pp);
    if (std::ranges::any_of(counts, [](int64_t count) { return count < 0; }))
      fail(Fault::kInvalid, "--stage-layers has a negative number");
    const int64_t given = std::accumulate(counts.begin(), counts.end(), int64_t{0}, checked_add);
    int64_t most = 0;
    for (const auto& [rule, total] : count_numbers(guide_, Subjects(weights_).parameters())) {
      if (rule->verb != Verb::kLayers) continue;
      most = std::max(most, total);
      if (counts.empty() && total % conversion_.pp != 0) {
        fail(Fault::kInvalid,
             "{} layers cannot be shared out evenly among {} pipeline stages. Give each stage's "
             "number with --stage-layers",
             total, conversion_.pp);
      }
    }
    if (!counts.empty() && given != most)
      fail(Fault::kInvalid, "--stage-layers adds up to {}, but the model has {}", given,
           count_of(most, "layer"));
  }

  // Returns nothing if all stages have as many layers.
  std::optional<std::vector<int64_t>> layers_of(int stage) const {
    const std::vector<int64_t>& counts = conversion_.stage_layers;
    if (counts.empty()) return std::nullopt;
    std::vector<int64_t> layers(static_cast<size_t>(counts[static_cast<size_t>(stage)]));
    std::iota(layers.begin(), layers.end(),
              std::accumulate(counts.begin(), counts.begin() + stage, int64_t{0}));
    return layers;
  }

  void add_rank(Localizer& localizer, const Coordinates& place) {
    std::vector<LocalEntry> held = localizer.held_at(place);
    std::erase_if(held, [&](const LocalEntry& local) {
      if (!local.has_rule && place.tp.size > 1) unsplit_.insert(local.parameter);
      if (guide_.find({Verb::kExperts}, local.parameter)) {
        const Rule* layout = guide_.layout_of(local.parameter);
        has_experts_ = true;
        cuts_experts_ = cuts_experts_ || (layout != nullptr && layout->verb == Verb::kSplit);
      }
      if (guide_.find({Verb::kLayers}, local.parameter)) return false;
      const auto stage = stage_of(local.parameter);
      if (!stage) unstaged_.insert(local.parameter);
      const auto owner = guide_.owner_of(local.parameter);
      return stage != place.pp.rank || (owner && stage_of(*owner) == stage);
    });
    ranks_.emplace_back(place, std::move(held));
  }

  void check_rules() const {
    const auto refuse = [](const std::set<std::string>& names, std::string_view rules) {
      if (names.empty()) return;
      fail(Fault::kInvalid,
           "no {} says how Megatron's ranks hold {}. Pass a guide that has one, or one that "
           "translates the names; `shardkeep guide` lists the built-in ones",
           rules, quote_some(std::vector(names.begin(), names.end())));
    };
    refuse(unsplit_, "split or replicate rule");
    refuse(unstaged_, "layers, first or last rule");
    if (conversion_.ep > 1 && !has_experts_)
      fail(Fault::kInvalid, "--ep needs experts, and no experts rule matches a weight");
  }

  Node state_of(const std::vector<LocalEntry>& held) const {
    Node model;
    for (const LocalEntry& local : held) {
      Node tensor = Node::tensor(local.entry.item);
      tensor.text = weights_[local.origin].name;
      put(model, nesting_.canonical(local.entry.name.substr(kWeights.size())), std::move(tensor));
    }
    Sizes sizes = source_.sizes;
    sizes.erase("expert_tensor_parallel_size");
    if (has_experts_) sizes["expert_tensor_parallel_size"] = cuts_experts_ ? conversion_.tp : 1;
    sizes["tensor_model_parallel_size"] = conversion_.tp;
    sizes["pipeline_model_parallel_size"] = conversion_.pp;
    sizes["expert_model_parallel_size"] = conversion_.ep;
    Node notes;
    notes.add({"guide"}, Node::string(guide_.text(true)));
    Node& arguments = notes.add({"args"}, {});
    for (const auto& [name, value] : sizes)
      arguments.add({name}, Node::value(std::to_string(value)));
    // It has no "args", because Megatron would compare them with its own.
    Node state;
    const auto version = sizes.find("checkpoint_version");
    state.add({"checkpoint_version"},
              Node::real(version == sizes.end() ? 3 : static_cast<double>(version->second)));
    if (step()) state.add({"iteration"}, Node::value(std::to_string(step().value_or(0))));
    state.add({"model"}, std::move(model));
    state.add({kNotesKey}, std::move(notes));
    return state;
  }

  Conversion conversion_;
  Checkpoint source_;  // With the sources of the padding.
  Guide guide_;
  Guide nesting_{builtin_guide("megatron-nesting").value_or(GuideText())};
  Deriver deriver_;
  std::vector<Entry> weights_;
  std::vector<std::pair<Coordinates, std::vector<LocalEntry>>> ranks_;
  std::set<std::string> unsplit_;
  std::set<std::string> unstaged_;
  bool has_experts_ = false;
  bool cuts_experts_ = false;
};

}  // namespace

std::vector<Entry> plan(const Conversion& conversion) { return Sharder(conversion).plan(); }

void write(const Conversion& conversion) { Sharder(conversion).write(); }

}  // namespace shardkeep::megatron
