// Exports the adapters of a PEFT model alone, as PEFT saves them.
#include "base/json.h"
#include "formats/hf/adapters.h"
#include "formats/hf/export.h"
#include "formats/hf/unrecorded_adapter.h"

namespace shardkeep::hf {
namespace {

// PEFT would pass over the weights of a module that the config does not name, unless it is tied to
// one that the config names.
void check_target_modules(const Adapter& adapter, const OrderedJson& settings) {
  const OrderedJson targets = settings.value("target_modules", OrderedJson());
  if (!targets.is_array() || settings.value("ensure_weight_tying", OrderedJson()) == true) return;
  for (const Entry& weight : adapter.weights) {
    const std::string key = "." + key_in_model(weight.name);
    const size_t end = key.find(".lora_");
    if (end == std::string::npos || key.find(".base_layer.") != std::string::npos) continue;
    const auto is_named = [&](const OrderedJson& target) {
      return target.is_string() && key.substr(0, end).ends_with("." + target.get<std::string>());
    };
    if (std::ranges::any_of(targets, is_named)) continue;
    fail(Fault::kInvalid,
         "the adapter has {}, which its config's target_modules leave out. Pass its own config",
         quote(weight.name));
  }
}

// PEFT would take weights of another rank for an error, and those of another method for nothing.
void check_adapter_config(const Adapter& adapter) {
  const OrderedJson settings = json_object_in(adapter.config).value_or(OrderedJson::object());
  const OrderedJson rank = settings.value("r", OrderedJson());
  if (settings.value("peft_type", OrderedJson()) != "LORA" || !rank.is_number_integer() ||
      !settings.value("rank_pattern", OrderedJson()).empty() ||
      !settings.value("target_parameters", OrderedJson()).empty())
    return;
  check_target_modules(adapter, settings);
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

void refuse_trained_base(const Conversion& conversion, const std::vector<std::string>& trained) {
  if (trained.empty()) return;
  conversion.require_allowed(Risk::kPartialModel,
                             fmt::format("weights outside the adapter were trained too, it seems: "
                                         "{}. For the whole model, pass --merge-adapter",
                                         quote_some(trained, 4)));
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
  if (!model.base.empty()) {
    refuse_trained_base(conversion, record ? record->trained_in_base
                                           : complete_unrecorded(conversion, weights, model));
  }
  if (!record && !is_file) {
    conversion.log(Level::kWarning,
                   "the source does not record its adapter, so nothing has checked that the "
                   "config's settings, such as lora_alpha, are those of training");
  }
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
