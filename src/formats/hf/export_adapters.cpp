// Exports the adapters of a PEFT model alone, as PEFT saves them.
#include "base/json.h"
#include "formats/hf/adapters.h"
#include "formats/hf/base_model.h"
#include "formats/hf/export.h"

namespace shardkeep::hf {
namespace {

// PEFT would take weights of another rank for an error, and those of another method for nothing.
void check_adapter_config(const Adapter& adapter) {
  const OrderedJson settings = json_object_in(adapter.config).value_or(OrderedJson::object());
  const OrderedJson rank = settings.value("r", OrderedJson());
  if (settings.value("peft_type", OrderedJson()) != "LORA" || !rank.is_number_integer() ||
      !settings.value("rank_pattern", OrderedJson()).empty() ||
      !settings.value("target_parameters", OrderedJson()).empty())
    return;
  bool has_magnitudes = false;
  for (const Entry& weight : adapter.weights) {
    has_magnitudes = has_magnitudes || weight.name.ends_with(".lora_magnitude_vector");
    const Dims& shape = weight.spec().shape;
    if (!weight.name.ends_with(".lora_A.weight") || shape.empty() || rank == shape[0]) continue;
    fail(Fault::kInvalid,
         "{} has the rank {}, but the adapter's config has r={}. Pass its own config",
         quote(weight.name), shape[0], dump_json(rank));
  }
  if (has_magnitudes == (settings.value("use_dora", OrderedJson()) == true)) return;
  fail(Fault::kInvalid,
       "the adapter {} DoRA's magnitudes, but its config has use_dora={}. Pass its own config",
       has_magnitudes ? "has" : "lacks", !has_magnitudes);
}

void check_complete(const Conversion& conversion, const Adapter& adapter,
                    const std::optional<Record>& record) {
  if (adapter.absent > 0) {
    conversion.require_allowed(Risk::kPartialModel,
                               fmt::format("the adapter {} would lack {}", quote(adapter.name),
                                           count_of(adapter.absent, "tensor")));
  }
  refuse_second_merge(adapter, record);
}

// The last two parts of a name, which files and state_dicts have in common.
std::string_view ending_of(std::string_view name) {
  name.remove_prefix(kModel.size());
  return name.substr(name.rfind('.', name.rfind('.') - 1) + 1);
}

// The size of the vocabulary in `trained`, or 0 if it is that of the model in the folder `path`.
// Returns nothing if that cannot be told.
std::optional<int64_t> resized_vocabulary(const std::shared_ptr<Store>& store,
                                          const std::string& path,
                                          const std::vector<Entry>& trained) {
  std::optional<Checkpoint> base;
  // The hub's cache may have only some of a model's files.
  if (!path.empty()) capture_error([&] { base = open(store, path, {.is_folder = true}); });
  if (!base) return std::nullopt;
  const Config config(*store, *base, "");
  if (!config.is_found()) return std::nullopt;
  const int64_t vocabulary = config.vocabulary();
  std::optional<int64_t> size;
  if (vocabulary == 0) size = 0;  // It has none, or names it otherwise. So any table counts.
  for (const Entry& table : base->catalog.entries()) {
    if (!table.name.starts_with(kModel) || !is_table(table)) continue;
    const int64_t rows = table.spec().shape[0];
    if (vocabulary > 0 && rows != vocabulary) continue;
    for (const Entry& own : trained) {
      if (!is_table(own) || ending_of(own.name) != ending_of(table.name)) continue;
      if (own.spec().shape[0] != rows) return own.spec().shape[0];
      size = 0;
    }
  }
  return size;
}

// Only the base itself shows whether the vocabulary has been resized. A config that names no base
// is that of a model which began from random weights.
void add_resized_embeddings(const Conversion& conversion, const std::vector<Entry>& weights,
                            AdaptedModel& model) {
  Adapter& adapter = model.adapters[0];
  const std::string name = base_named_in(adapter.config);
  if (name.empty() || model.base.empty()) return;
  const std::string folder = folder_of_base(*conversion.store, adapter.config, conversion.io);
  if (const auto tokens = resized_vocabulary(conversion.store, folder, model.base)) {
    if (*tokens > 0) add_embeddings(adapter, weights, *tokens);
    return;
  }
  const size_t count = adapter.weights.size();
  for (const Entry& weight : model.base) {
    if (is_table(weight)) add_embeddings(adapter, weights, weight.spec().shape[0]);
  }
  if (adapter.weights.size() == count) return;
  conversion.log(Level::kInfo,
                 fmt::format("the vocabulary of {} is not at hand, so the adapter has the "
                             "embeddings too, in case they were resized",
                             quote(name)));
}

// The names of the weights for which the source's optimizer has a tensor of the same shape.
std::vector<std::string> trained_among(const std::vector<Entry>& weights, const Catalog& source) {
  constexpr std::string_view kOptimizer = "optimizer/";
  const Catalog candidates(weights);
  std::set<std::string> names;
  for (const Entry& state : source.entries()) {
    if (!state.name.starts_with(kOptimizer) || state.spec().kind != Kind::kTensor) continue;
    const std::string key(top_level_key(std::string_view(state.name).substr(kOptimizer.size())));
    const Entry* weight = candidates.find(std::string(kModel) + key);
    if (weight != nullptr && weight->spec().shape == state.spec().shape) names.insert(weight->name);
  }
  return {names.begin(), names.end()};
}

void refuse_trained_base(const Conversion& conversion, const std::vector<std::string>& trained) {
  if (trained.empty()) return;
  conversion.require_allowed(Risk::kPartialModel,
                             fmt::format("{} is trained too, but is no part of an adapter. For "
                                         "the whole model, pass --merge-adapter",
                                         quote_some(trained, 4)));
}

void complete_unrecorded(const Conversion& conversion, const std::vector<Entry>& weights,
                         AdaptedModel& model) {
  add_resized_embeddings(conversion, weights, model);
  if (!model.base.empty()) {
    refuse_trained_base(conversion, trained_among(weights_outside(model.adapters[0], weights),
                                                  conversion.source->catalog));
  }
  conversion.log(Level::kWarning,
                 "the source does not record its adapter, so nothing has checked that the config's "
                 "settings are the adapter's, or that the base was frozen");
}

// PEFT puts "default" at the top, and any other adapter into a folder of its name.
const Adapter& adapter_at_top(const std::vector<Adapter>& adapters) {
  auto top = std::ranges::find(adapters, "default", &Adapter::name);
  if (top == adapters.end()) top = std::ranges::find(adapters, true, &Adapter::is_active);
  return top == adapters.end() ? adapters[0] : *top;
}

}  // namespace

std::vector<WeightSet> export_adapters(const Conversion& conversion,
                                       const std::vector<Entry>& weights,
                                       const std::optional<Record>& record, Deriver& deriver) {
  const Checkpoint& source = *conversion.source;
  Store& store = *conversion.store;
  const auto& files = source.sources.files;
  const bool is_file =
      !source.merge && !files.empty() && file_name_of(files[0].path).starts_with(kAdapter.stem);
  const bool is_given = !source.merge && is_adapter_config(store, conversion.config);
  const Config config(store, source, is_given ? conversion.config : "", kAdapter);
  AdaptedModel model;
  if (!is_file)
    model = split_adapters(weights, record, is_given || !record ? config.text() : "", deriver);
  if (model.adapters.empty()) {
    if (!is_file && !is_given) return {};
    const OrderedJson type = setting_in(config.text(), "peft_type");
    if (!is_file && (type == "LORA" || has_base_layers(weights))) {
      fail(Fault::kInvalid,
           "{} has no LoRA weights, and no record of another adapter. If it has one, load it into "
           "the model, and call save_pretrained",
           quote(source.path));
    }
    model.adapters = {{"", config.text(), weights}};
  }
  if (!conversion.config.empty() && !is_given) {
    fail(Fault::kInvalid,
         "{} has an adapter, which the model of {} would not take. For the whole model pass "
         "--merge-adapter, and for the adapter alone {}",
         quote(source.path), quote(conversion.config),
         record || is_file ? "leave --config out" : "give its adapter_config.json to --config");
  }
  if (record && !model.base.empty()) refuse_trained_base(conversion, record->trained_in_base);
  if (!record && !is_file) complete_unrecorded(conversion, weights, model);
  std::vector<WeightSet> sets;
  const Adapter& top = adapter_at_top(model.adapters);
  for (Adapter& adapter : model.adapters) {
    check_complete(conversion, adapter, record);
    check_adapter_config(adapter);
    WeightSet set{&adapter == &top ? "" : adapter.name, &kAdapter, false,
                  std::move(adapter.weights)};
    if (&adapter == &top) set.files = config.files(std::nullopt);
    std::erase_if(set.files, [](const auto& file) { return file.first == kAdapter.config; });
    if (!adapter.config.empty()) set.files.emplace_back(kAdapter.config, adapter.config);
    sets.insert(&adapter == &top ? sets.end() : sets.begin(), std::move(set));
  }
  if (is_given || !record) config.tell_origin(conversion);
  if (record && !record->remark.empty()) conversion.log(Level::kInfo, printable(record->remark));
  return sets;
}

}  // namespace shardkeep::hf
