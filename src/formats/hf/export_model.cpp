// Gives a model's weights the names of save_pretrained, once they are known to fit its config.
#include "base/json.h"
#include "catalog/quantization.h"
#include "encoding/safetensors_header.h"
#include "formats/hf/export.h"
#include "formats/hf/fit.h"
#include "formats/hf/spelling.h"
#include "guide/traced.h"
#include "guide/translate.h"
#include "tensor/items.h"

namespace shardkeep::hf {
namespace {

class ModelExporter {
 public:
  ModelExporter(const Conversion& conversion, std::vector<Entry> weights,
                std::optional<Record> record, Deriver& deriver)
      : conversion_(conversion),
        source_(*conversion.source),
        deriver_(deriver),
        config_(*conversion.store, source_, conversion.config),
        record_(std::move(record)),
        set_{.weights = std::move(weights)} {}

  WeightSet run() && {
    refuse_several_models();
    spell_for_transformers(config_, conversion_);
    if (const auto text = builtin_guide("transformers-" + config_.model_type()))
      guide_ = Guide(*text);
    consult_transformers();
    record_ ? name_by_record(*record_) : name_by_guide();
    spell_rope();
    keep_in_fp32();
    if (config_.has("_diffusers_version") || source_file().starts_with(kDiffusers.stem))
      set_.naming = &kDiffusers;
    set_.has_shards = !config_.has("pretrained_cfg");  // timm reads one file.
    set_.files = config_.files(main_dtype());
    tell_of_config();
    return std::move(set_);
  }

 private:
  std::string source_file() const {
    return source_.sources.files.empty() ? "" : file_name_of(source_.sources.files[0].path);
  }

  bool is_edited() const {
    return source_.is_selected || source_.is_translated ||
           (source_.merge && source_.merge->needs_check);
  }

  // Whether the names and the config are those of a Hugging Face folder.
  bool is_folder() const {
    return source_.format == "hf" && !is_edited() && config_.is_found() &&
           conversion_.config.empty();
  }

  void refuse_several_models() const {
    if (record_ || !config_.is_recorded()) return;
    const Attachments* files = attachments_of_model(source_);
    if (!files->contains(kRecordFile)) return;
    std::vector<std::string> others;
    std::string start;
    for (const Entry& weight : set_.weights) {
      if (weight.attachments.get() != files) others.push_back(weight.name);
      if (weight.attachments.get() != files) continue;
      if (start.empty()) start = weight.name;
      start.erase(std::ranges::mismatch(start, weight.name).in1, start.end());
    }
    fail(Fault::kInvalid,
         "{} has a Hugging Face model, and beside it {}. Choose one model, as with --only {}, or "
         "pass the config for them all with --config",
         quote(source_.path), quote_some(others, 4),
         quote(start.substr(0, start.find('.', kModel.size()) + 1) + "*"));
  }

  // Asking takes seconds, so it is left out where the answer is known or could change nothing.
  void consult_transformers() {
    if (!config_.is_found()) return;
    const bool is_records = record_ && config_.is_like_recorded();
    if (!is_records && record_) {
      if (const auto heads = config_.other_heads(); !heads.empty() && !source_.is_translated)
        conversion_.require_allowed(Risk::kOtherClass, "the config has " + heads[0]);
      record_->shapes.clear();
      record_->config_keys = record_->older_keys = "{}";
    }
    const bool keeps_names = is_folder() && (source_.is_dequantized || source_.merge);
    if (config_.has("quantization_config")) {
      refuse_plain_floats();
      unchecked_ = "they are quantized";
    } else if (is_records &&
               (!is_edited() || misfit_of(Catalog(set_.weights), *record_).is_none())) {
      unchecked_ = "the model could not be built from its config when it was saved";
    } else if (config_.model_type().empty()) {
      unchecked_ = "it has no model_type, and so is not one of transformers";
    } else if (keeps_names && !needs_fp32_names() && !lacks_older_rope_keys(config_)) {
      unchecked_ = "they have the source's names. To have them checked, pass --config";
    } else {
      const bool are_files = source_.format == "hf" || source_.is_translated;
      Answer answer = ask_transformers(config_.text(), set_.weights, are_files, conversion_.io);
      if (answer.is_misfit) conversion_.require_allowed(Risk::kOtherClass, answer.problem);
      unchecked_ = std::move(answer.problem);
      if (answer.record) record_ = std::move(answer.record);
    }
  }

  void refuse_plain_floats() const {
    const auto is_plain = [](const Entry& weight) {
      const Spec& spec = weight.spec();
      return !is_scale(weight) &&
             (is_float(spec.dtype) ? size_of(spec.dtype) > 1 : spec.dtype == DType::kInt64);
    };
    if (!std::ranges::all_of(set_.weights, is_plain)) return;
    conversion_.require_allowed(Risk::kOtherClass,
                                "the config has a quantization_config, but no weight is quantized. "
                                "Pass the config of the model of floats with --config");
  }

  // Whether a tensor that is stored in fp32 is narrowed, and no guide says if it may be.
  bool needs_fp32_names() const {
    return guide_.is_empty() && std::ranges::any_of(set_.weights, [&](const Entry& weight) {
             return weight.spec().dtype == DType::kFloat32 && weight.history.empty() &&
                    is_half(conversion_.weight_dtype_of(weight.spec()));
           });
  }

  std::vector<Entry> viewed(const std::string& views) const {
    return entries_of(translate_by_views(Catalog(set_.weights), kModel, views, deriver_));
  }

  void name_by_record(const Record& record) {
    const Catalog in_memory(viewed(record.from_files));
    refuse_misfit(conversion_, in_memory, record, is_folder());
    if (!record.shapes.empty()) unchecked_.clear();
    fit_config(record);
    // The base's head goes if the adapter has brought another.
    if (source_.merge && !setting_in(record.config_keys, "architectures").is_null())
      std::erase_if(set_.weights, [&](auto& one) { return record.other_parts.contains(one.name); });
    // Files that transformers has to convert have its names already.
    const bool are_files = count_views(record.from_files) > 0;
    const bool ties_hold = check_ties(in_memory, record);
    if (record.shapes.empty() || (are_files && ties_hold && !record.ties.empty())) {
      drop_plain_ties();
    } else if (!are_files) {
      for (const auto& tie : record.ties) {
        if (ties_hold && in_memory.find(tie.first) != nullptr &&
            in_memory.find(tie.second) != nullptr)
          set_.ties.emplace_back(tie);
      }
      drop_ties();
      std::erase_if(set_.weights,
                    [&](const Entry& one) { return record.unsaved.contains(one.name); });
    }
    if (are_files) return;
    set_.weights = viewed(record.to_files);
    const Catalog written(set_.weights);
    std::erase_if(set_.ties, [&](const auto& tie) { return written.find(tie.second) == nullptr; });
  }

  void name_by_guide() {
    if (guide_.has(Verb::kRename) && !config_.has("quantization_config")) {
      GuideWarnings unheeded;
      set_.weights = translate(set_.weights, guide_, Direction::kForward, deriver_, unheeded);
      find_ties(set_.weights);
    }
    drop_plain_ties();
    const bool is_known = !guide_.is_empty() || builtin_guide(config_.model_type());
    if (is_known && !is_folder() && !source_.is_selected) follow_grown_vocabulary();
  }

  // The models that have built-in guides have a row for each token, and no more.
  void follow_grown_vocabulary() {
    const int64_t vocabulary = config_.vocabulary();
    std::set<int64_t> rows;
    for (const Entry& weight : set_.weights) {
      if (is_table(weight)) rows.insert(weight.spec().shape[0]);
    }
    if (const auto size = rows.lower_bound(vocabulary); vocabulary > 0 && size != rows.end())
      set_to_fit(config_.vocabulary_keys(*size));
  }

  void set_to_fit(const std::string& keys) {
    if (config_.set_keys(keys))
      conversion_.log(Level::kInfo, "to fit the weights, the config gets " + keys);
  }

  void fit_config(const Record& record) {
    if (!config_.model_type().empty() && !record.shapes.empty())
      config_.add_keys(dump_json(Json{{"architectures", Json::array({record.class_name})}}));
    config_.add_keys(record.older_keys);
    set_to_fit(record.config_keys);
  }

  // A record has the keys, if there are any. A folder's config stays as good as it was.
  void spell_rope() {
    add_older_rope_keys(config_);
    if (record_ || is_folder() || !lacks_older_rope_keys(config_)) return;
    conversion_.require_allowed(
        Risk::kRopeScaling,
        fmt::format("the config has rope_parameters for each kind of layer, for which transformers "
                    "4 would take its defaults, and no transformers was able to give that "
                    "version's keys: {}",
                    unchecked_));
  }

  // Returns whether the weights that the class ties are equal. If not, the config must say so.
  bool check_ties(const Catalog& in_memory, const Record& record) {
    std::vector<std::string> apart;
    for (const auto& [alias, owner] : record.ties) {
      const Entry* second = in_memory.find(alias);
      const Entry* first = in_memory.find(owner);
      if (first != nullptr && second != nullptr && !first->item.same_as(second->item) &&
          !deriver_.are_equal({first->item, second->item}))
        apart.push_back(alias);
    }
    if (apart.empty() || config_.forbids_ties()) return apart.empty();
    const std::string text = "the config ties " + quote_some(apart) + " to other values";
    if (config_.set_keys(record.untying_keys)) {
      conversion_.log(Level::kInfo, text + ", so it now says that nothing is tied");
    } else {
      conversion_.require_allowed(Risk::kOtherClass,
                                  text +
                                      ", and for this model cannot say otherwise. Only "
                                      "transformers 5 would notice that, and keep them apart");
    }
    return false;
  }

  // transformers ties the head to the embeddings itself, and expects only the first name. It may
  // know nothing of other ties, so those get every name.
  void drop_plain_ties() {
    if (config_.forbids_ties() || config_.has("pretrained_cfg")) return;
    std::unordered_map<std::string_view, int> aliases;
    for (const Entry& weight : set_.weights) ++aliases[weight.tied_to];
    for (const Entry& weight : set_.weights) {
      if (!weight.tied_to.empty() && aliases[weight.tied_to] == 1 &&
          !is_in_numbered_layer(weight.name))
        set_.ties.emplace_back(weight.name, weight.tied_to);
    }
    drop_ties();
  }

  void drop_ties() {
    std::vector<std::string> names;
    names.reserve(set_.ties.size());
    for (const auto& [alias, owner] : set_.ties) names.push_back(alias.substr(kModel.size()));
    if (names.empty()) return;
    const std::map<std::string, std::string> dropped(set_.ties.begin(), set_.ties.end());
    std::erase_if(set_.weights, [&](const Entry& one) { return dropped.contains(one.name); });
    conversion_.log(Level::kInfo,
                    "tied, and so left for transformers to tie again: " + quote_some(names));
  }

  void keep_in_fp32() {
    if (!conversion_.dtype || !is_half(*conversion_.dtype)) return;
    std::vector<std::string> kept;
    for (Entry& weight : set_.weights) {
      const std::string key = weight.name.substr(kModel.size());
      const bool is_listed = record_ && record_->fp32.contains(*conversion_.dtype)
                                 ? record_->fp32.at(*conversion_.dtype).contains(weight.name)
                                 : !!guide_.find({Verb::kFp32}, key);
      if (!is_listed || weight.spec().dtype != DType::kFloat32) continue;
      weight.item = keeping_dtype(weight.item);
      kept.push_back(key);
    }
    if (!kept.empty())
      conversion_.log(Level::kInfo,
                      "kept in float32, as the model keeps them: " + quote_some(kept, 4));
  }

  // The dtype that most elements have; nothing if any weight is an 8-bit float.
  std::optional<DType> main_dtype() const {
    std::map<DType, int64_t> counts;
    for (const Entry& weight : set_.weights) {
      const DType dtype = conversion_.weight_dtype_of(weight.spec());
      if (is_float(dtype) && size_of(dtype) == 1) return std::nullopt;
      if (is_float(dtype) && !weight.spec().keeps_dtype)
        counts[dtype] += volume(weight.spec().shape);
    }
    if (counts.empty()) return std::nullopt;
    return std::ranges::max_element(counts, {}, [](const auto& count) { return count.second; })
        ->first;
  }

  void tell_of_config() const {
    config_.tell_origin(conversion_);
    if (!config_.is_found() || unchecked_.empty()) return;
    conversion_.log(Level::kWarning,
                    "the weights are not checked against the config: " + unchecked_);
  }

  const Conversion& conversion_;
  const Checkpoint& source_;
  Deriver& deriver_;
  Config config_;
  Guide guide_;  // The built-in one from the names of a state_dict to those of files.
  std::optional<Record> record_;
  std::string unchecked_;  // Why nothing has checked the weights.
  WeightSet set_;
};

}  // namespace

std::vector<Entry> weights_in(const Conversion& conversion) {
  std::vector<Entry> weights;
  std::vector<std::string> others;
  std::set<std::string> groups;
  for (const Entry& entry : conversion.source->catalog.entries()) {
    if (entry.spec().kind == Kind::kContainer) continue;
    if (!entry.name.starts_with(kModel)) {
      if (entry.spec().kind == Kind::kTensor) groups.emplace(top_level_key(entry.name));
      continue;
    }
    const std::string part = entry.name.substr(kModel.size());
    const bool extra = top_level_key(part).ends_with("_extra_state");
    if (entry.spec().kind == Kind::kValue || (extra && part.find('/') != std::string::npos)) {
      if (entry.spec().kind != Kind::kValue || entry.item.json() != "null")
        others.push_back(entry.name);
    } else if (part.find('/') != std::string::npos || entry.spec().scope == Scope::kPerRank ||
               part == safetensors::kMetadataKey || entry.spec().dtype == DType::kComplex128) {
      fail(Fault::kInvalid,
           "{} is not a weight that Hugging Face's format can hold; choose with --only, or change "
           "the name with --rename",
           quote(entry.name));
    } else {
      weights.push_back(entry);
    }
  }
  if (weights.empty()) conversion.refuse_lack_of_weights(std::vector(groups.begin(), groups.end()));
  if (!others.empty())
    Conversion::refuse_names(
        "Hugging Face's format holds only weights, and so not " + quote_some(others), others);
  conversion.warn_of_buffers(weights);
  find_ties(weights);
  return weights;
}

WeightSet export_model(const Conversion& conversion, std::vector<Entry> weights,
                       std::optional<Record> record, Deriver& deriver) {
  return ModelExporter(conversion, std::move(weights), std::move(record), deriver).run();
}

}  // namespace shardkeep::hf
