#include "tools/merge_adapter.h"

#include "catalog/dequantize.h"
#include "catalog/ingredient.h"
#include "catalog/quantization.h"
#include "catalog/refusals.h"
#include "formats/hf/adapters.h"
#include "formats/hf/base_model.h"
#include "formats/hf/base_prefix.h"
#include "formats/hf/config.h"
#include "formats/hf/lora.h"
#include "guide/traced.h"
#include "open/formats.h"

namespace shardkeep {
namespace {

std::string named_base(Store& store, const std::string& adapter_config, const IoOptions& io) {
  const std::string name = hf::base_named_in(adapter_config);
  if (name.empty())
    fail(Fault::kInvalid, "the adapter's config names no base model. Pass its folder with --base");
  if (std::string folder = hf::folder_of_base(store, adapter_config, io); !folder.empty())
    return folder;
  fail(Fault::kInvalid,
       "the adapter's base model is {}, which is no folder here. Pass its folder with --base; for "
       "a model of the hub, `hf download` prints one",
       quote(name));
}

// Only the weights, which must be complete.
Checkpoint weights_of(Checkpoint checkpoint) {
  check_convertible(checkpoint, std::array{std::string("model")});
  std::vector<Entry> entries = checkpoint.catalog.entries();
  std::erase_if(entries, [](const Entry& entry) { return top_level_key(entry.name) != "model"; });
  checkpoint.catalog = Catalog(std::move(entries));
  std::erase_if(checkpoint.notes,
                [](const Note& note) { return !note.key.empty() && note.key != "model"; });
  return checkpoint;
}

void refuse_subclass_weights(const Checkpoint& base) {
  refuse_subclasses(base.catalog, std::array{std::string("model")},
                    "--merge-adapter without a --base of floats");
}

// Without a dtype, a weight is rounded only once the adapter is in it.
Checkpoint as_floats(Checkpoint base, std::optional<DType> dtype) {
  base = dequantized(std::move(base), dtype && is_half(*dtype) ? *dtype : DType::kFloat32);
  for (const QuantizedWeight& weight : quantized_weights(base)) {
    if (weight.obstacle.empty()) continue;
    fail(Fault::kInvalid,
         "the base's {} is quantized, and cannot be dequantized, as {}. Pass the model of floats "
         "with --base",
         quote(weight.codes->name), weight.obstacle);
  }
  return base;
}

Checkpoint open_base(const std::shared_ptr<Store>& store, const std::string& path,
                     const Checkpoint& source, const MergeOptions& options) {
  GuideOptions guide_options;
  guide_options.config_path = options.config;
  guide_options.target_naming = GuideOptions::kHuggingFace;
  guide_options.allowed = source.allowed;
  Checkpoint base = weights_of(open_checkpoint(store, path, guide_options));
  refuse_subclass_weights(base);
  base.own_guide.reset();
  base.guide = nullptr;
  return base;
}

// Whether the adapter may change an embedding or a head, which have a row for each token.
bool may_change_a_tie(const hf::Adapter& adapter, int64_t vocabulary) {
  return vocabulary > 0 && std::ranges::any_of(adapter.weights, [&](const Entry& weight) {
           const auto has_all_tokens = [&](int64_t size) { return size >= vocabulary; };
           return !hf::is_in_numbered_layer(weight.name) &&
                  (std::ranges::any_of(weight.spec().shape, has_all_tokens) ||
                   weight.name.find(".trainable_tokens_") != std::string::npos);
         });
}

// A model's files leave out the second name of a tie, or have it as a tensor of its own.
void restore_ties(std::vector<Entry>& base, const hf::Record& record, const Deriver& deriver) {
  for (const auto& [alias, owner] : record.ties) {
    const auto first = std::ranges::find(base, owner, &Entry::name);
    if (first == base.end()) continue;
    Entry twin = *first;
    twin.name = alias;
    const auto own = std::ranges::find(base, alias, &Entry::name);
    if (own != base.end() && !deriver.are_equal({own->item, twin.item})) continue;
    if (own != base.end()) base.erase(own);
    base.push_back(std::move(twin));
  }
  find_ties(base);
}

class AdapterMerger {
 public:
  AdapterMerger(const std::shared_ptr<Store>& store, const Checkpoint& source,
                const MergeOptions& options)
      : store_(store), source_(weights_of(source)), options_(options) {}

  Checkpoint run() && {
    find_adapters();
    is_own_base_ = !model_.base.empty() && options_.base.empty();
    is_own_base_ ? take_own_base() : take_given_base();
    merged_.merge = merge_;
    const hf::Config config(*store_, merged_, options_.config);
    Deriver deriver(merged_.sources);
    if (!is_own_base_) check_family(config);
    if (!is_own_base_ || !record_) restore_names_and_ties(config, deriver);
    if (!is_own_base_) take_prefix_of_adapter();
    const std::vector<Entry> before = entries_;
    for (const hf::Adapter& adapter : model_.adapters) merge(adapter, deriver);
    merged_.catalog = Catalog(std::move(entries_));
    note_changed_settings(before, config);
    merge_.needs_check |= merged_.catalog.entries().size() > before.size();
    if (!to_base_files_.empty())
      merged_.catalog = Catalog(
          entries_of(translate_by_views(merged_.catalog, hf::kModel, to_base_files_, deriver)));
    merged_.step = source_.step;
    merged_.merge = std::move(merge_);
    return std::move(merged_);
  }

 private:
  void merge(const hf::Adapter& adapter, Deriver& deriver) {
    if (adapter.weights.empty()) return;
    std::map<std::string, std::string> own_names;
    if (!is_own_base_ && !fits(adapter)) own_names = hf::remove_prefix_for(adapter, entries_);
    try {
      entries_ = hf::merge_lora(std::move(entries_), adapter.weights, adapter.config, !is_own_base_,
                                deriver, options_.dtype);
    } catch (const Error& error) {
      if (unanswered_.empty() || error.fault() != Fault::kInvalid) throw;
      fail(Fault::kInvalid,
           "{} (The base's files may have other names or leave out a tied weight, and transformers "
           "cannot say: {})",
           error.what(), unanswered_);
    }
    hf::rename_all(entries_, own_names);
    merged_.identity += adapter.config;
  }

  bool fits(const hf::Adapter& adapter) const {
    return hf::adapter_fits(entries_, adapter.weights, adapter.config);
  }

  // For a bare base. The output is then of the adapter's class, whose names the export checks.
  void take_prefix_of_adapter() {
    const std::string name = record_ ? record_->class_name : "";
    if (!name.ends_with("Model") || name.ends_with("HeadModel")) return;
    if (fits(model_.adapters[0]) || !hf::add_prefix_for(model_.adapters[0], entries_)) return;
    to_base_files_.clear();
    merge_.needs_check = true;
  }

  void find_adapters() {
    std::vector<Entry> weights = source_.catalog.entries();
    std::erase_if(weights, [](const Entry& one) { return one.spec().kind != Kind::kTensor; });
    if (options_.base.empty()) refuse_subclass_weights(source_);
    record_ = hf::take_record(source_, weights);
    const hf::Config config(*store_, source_, options_.adapter_config, hf::kAdapter);
    Deriver deriver(source_.sources);
    const bool is_recorded = record_ && options_.adapter_config.empty();
    if (record_ || config.is_found())
      model_ = hf::split_adapters(weights, record_, is_recorded ? "" : config.text(), deriver);
    if (!record_ && config.is_found() && model_.base.empty() && source_.format == "hf")
      model_.adapters = {{"", config.text(), weights}};
    std::erase_if(model_.adapters, [](const hf::Adapter& one) { return !one.is_active; });
    if (!model_.adapters.empty()) return;
    if (weights.empty()) {
      fail(
          Fault::kInvalid,
          "{} has no weights under 'model/'. First convert it with a --rename that puts them there",
          quote(source_.path));
    }
    if (config.is_found())
      fail(Fault::kInvalid, "--merge-adapter finds no LoRA weights in {}", quote(source_.path));
    fail(Fault::kInvalid,
         "--merge-adapter needs an adapter, but {} has no {}, and no record of one. If it has an "
         "adapter's weights, give that file to --config",
         quote(source_.path), hf::kAdapter.config);
  }

  void take_own_base() {
    merged_ = source_;
    if (!hf::Config(*store_, source_, options_.config).is_found()) {
      merge_.config_folder = hf::folder_of_base(*store_, model_.adapters[0].config, options_.io);
      merge_.adapter_folder = adapter_folder();
    }
    merged_.catalog = Catalog(std::move(model_.base));
    finish_base();
    if (!record_ || !record_->is_merged) return;
    // PEFT has added the low-rank parts already, but keeps the modules that it trains in full
    // apart.
    for (hf::Adapter& adapter : model_.adapters) {
      std::erase_if(adapter.weights, [](const Entry& weight) {
        return weight.name.find(".lora_") != std::string::npos ||
               weight.name.find(".trainable_tokens_") != std::string::npos;
      });
    }
  }

  void take_given_base() {
    if (record_ && !record_->trained_in_base.empty() &&
        !source_.allowed.contains(Risk::kPartialModel)) {
      fail(Fault::kInvalid,
           "{} is trained too, and another base would not have that. Leave --base out",
           quote_some(record_->trained_in_base, 4));
    }
    const std::string path = options_.base.empty()
                                 ? named_base(*store_, model_.adapters[0].config, options_.io)
                                 : options_.base;
    merged_ = open_base(store_, path, source_, options_);
    merge_.adapter_folder = adapter_folder();
    finish_base();
    for (hf::Adapter& adapter : model_.adapters) {
      hf::refuse_second_merge(adapter, record_);
      source_.catalog = Catalog(std::move(adapter.weights));
      adapter.weights = add_ingredient(merged_, source_);
    }
    merged_.notes.insert(merged_.notes.end(), source_.notes.begin(), source_.notes.end());
    record_ = hf::take_record(merged_, entries_);
  }

  std::string adapter_folder() const {
    const bool is_folder = store_->status(source_.path).value_or(FileStatus()).is_folder;
    return is_folder ? source_.path : parent_of(source_.path);
  }

  void finish_base() {
    merged_ = as_floats(std::move(merged_), options_.dtype);
    merged_.sizes.clear();
    entries_ = merged_.catalog.entries();
  }

  // PEFT notes the base's class if the adapter has no task_type. Heads of one family may differ.
  void check_family(const hf::Config& config) const {
    const std::string wanted =
        hf::text_in(model_.adapters[0].config, "/auto_mapping/base_model_class");
    const std::string given = hf::text_in(config.text(), "/architectures/0");
    const size_t end = wanted.find("For");
    if (end == std::string::npos || given.find("For") == std::string::npos ||
        given.starts_with(wanted.substr(0, end + 1)) || source_.allowed.contains(Risk::kOtherModel))
      return;
    fail(Fault::kInvalid, "the adapter was trained on a {}, but the base is a {}. {}",
         printable(wanted), printable(given), how_to_allow(Risk::kOtherModel, Caller::kProgram));
  }

  // An adapter was trained on the names and ties of a state_dict, where a base may have those of
  // files.
  void restore_names_and_ties(const hf::Config& config, Deriver& deriver) {
    const bool all_fit =
        std::ranges::all_of(model_.adapters, [&](const hf::Adapter& one) { return fits(one); });
    const auto changes_tie = [&](const hf::Adapter& one) {
      return may_change_a_tie(one, config.vocabulary());
    };
    const bool needs_ties =
        !config.forbids_ties() && std::ranges::any_of(model_.adapters, changes_tie);
    if (!record_ && !config.model_type().empty() && (!all_fit || needs_ties)) {
      hf::Answer answer = hf::ask_transformers(config.text(), entries_, true, options_.io);
      if (!answer.record && all_fit) {
        fail(Fault::kInvalid,
             "the adapter may change weights that the base has tied, and transformers cannot say "
             "which those are: {}",
             answer.problem);
      }
      unanswered_ = std::move(answer.problem);
      record_ = std::move(answer.record);
    }
    if (!record_) return;
    const auto views = all_fit ? "[]" : record_->from_files;
    entries_ = entries_of(translate_by_views(Catalog(entries_), hf::kModel, views, deriver));
    if (!all_fit) merge_.needs_check = true;
    if (count_views(views) > 0) to_base_files_ = record_->to_files;
    restore_ties(entries_, *record_, deriver);
  }

  void note_changed_settings(const std::vector<Entry>& before, const hf::Config& config) {
    const Catalog& after = merged_.catalog;
    const int64_t vocabulary = config.vocabulary();
    int64_t tokens = vocabulary;
    for (const Entry& old : before) {
      const Dims& shape = after.find(old.name)->spec().shape;
      if (shape.size() == 2 && old.spec().shape[0] == vocabulary && shape[0] != vocabulary)
        tokens = shape[0];
    }
    if (tokens != vocabulary) {
      // If any tensor is left at the old size, the export checks whether the class takes that.
      merge_.needs_check |= std::ranges::any_of(after.entries(), [&](const Entry& weight) {
        return !hf::is_in_numbered_layer(weight.name) &&
               std::ranges::count(weight.spec().shape, vocabulary) > 0;
      });
      merge_.config_changes.push_back(config.vocabulary_keys(tokens));
      merged_.notes.push_back(
          {"model", fmt::format("the adapter has {} tokens, and the base {}", tokens, vocabulary)});
    }
    if (!record_) return;
    for (const auto& [alias, owner] : record_->ties) {
      const Entry* second = after.find(alias);
      const Entry* first = after.find(owner);
      if (first == nullptr || second == nullptr || first->item.same_as(second->item)) continue;
      if (record_->untying_keys == "{}") merge_.needs_check = true;  // The export then objects.
      merge_.config_changes.push_back(record_->untying_keys);
    }
  }

  const std::shared_ptr<Store>& store_;
  Checkpoint source_;
  const MergeOptions& options_;
  std::optional<hf::Record> record_;  // The source's, and then the base's.
  std::string to_base_files_;  // The views that give the base's own names back, if it lost them.
  std::string unanswered_;     // Why transformers has not given the base's names.
  hf::AdaptedModel model_;
  bool is_own_base_ = false;  // The base is the very model that was trained.
  Checkpoint merged_;
  Merge merge_;
  std::vector<Entry> entries_;
};

}  // namespace

Checkpoint merge_adapter(const std::shared_ptr<Store>& store, const Checkpoint& source,
                         const MergeOptions& options) {
  return AdapterMerger(store, source, options).run();
}

}  // namespace shardkeep
