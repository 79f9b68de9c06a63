#include "formats/hf/adapters.h"

#include "base/json.h"
#include "formats/hf/config.h"
#include "guide/traced.h"

namespace shardkeep::hf {
namespace {

// A name in the state_dict of a model with LoRA layers. In memory, PEFT puts the adapter's name
// after each of the dicts below; a file leaves that name out.
struct LoraName {
  std::string module;   // Up to the dict, with a dot at its end.
  std::string dict;     // Empty for a tensor of the base.
  std::string adapter;  // Empty if the name is as files have it.
  std::string rest;

  explicit LoraName(std::string_view name) {
    name.remove_prefix(kModel.size());
    if (name.starts_with(kPeftPrefix)) name.remove_prefix(kPeftPrefix.size());
    for (const std::string_view part : split_text(name, ".")) {
      if (!dict.empty() && adapter.empty() && rest.empty() && part != "weight" && part != "bias") {
        adapter = part;
      } else if (!dict.empty()) {
        rest.append(".").append(part);
      } else if (is_dict(part)) {
        dict = part;
      } else {
        module.append(part).push_back('.');
      }
    }
  }

  static bool is_dict(std::string_view part) {
    constexpr std::array kDicts = {"lora_A",
                                   "lora_B",
                                   "lora_embedding_A",
                                   "lora_embedding_B",
                                   "lora_magnitude_vector",
                                   "modules_to_save",
                                   "trainable_tokens_delta"};
    return std::ranges::count(kDicts, part) > 0;
  }

  std::string in_file() const {
    std::string key = module + dict + (dict == "lora_magnitude_vector" ? "" : rest);
    if (dict == "modules_to_save") key = module + rest.substr(rest.empty() ? 0 : 1);
    if (dict.empty()) key.pop_back();
    return fmt::format("{}{}{}", kModel, kPeftPrefix, key);
  }

  std::string in_base() const {
    std::string key;
    for (const std::string_view part : split_text(module, ".")) {
      if (part != "base_layer" && part != "original_module" && part != "token_adapter")
        key.append(key.empty() ? "" : ".").append(part);
    }
    return std::string(kModel) + key;
  }
};

Entry renamed_to(Entry entry, const std::string& name) {
  if (name != entry.name) entry.add_history("from " + std::exchange(entry.name, name));
  return entry;
}

// The tensors of the base that PEFT saves with an adapter: adapted embeddings, and trained biases.
bool goes_with_adapter(const LoraName& name, const std::set<std::string>& embeddings,
                       const OrderedJson& bias) {
  const size_t wrapper = name.module.rfind("base_layer.");
  const bool is_adapted = wrapper != std::string::npos;
  if (is_adapted && embeddings.contains(name.module.substr(0, wrapper))) return true;
  return name.module.ends_with("bias.") &&
         name.module.find("original_module") == std::string::npos &&
         (bias == "all" || (bias == "lora_only" && is_adapted));
}

AdaptedModel split_by_names(const std::vector<Entry>& weights, const std::string& config) {
  const OrderedJson settings = json_object_in(config).value_or(OrderedJson::object());
  std::set<std::string> adapters;
  std::set<std::string> embeddings;
  bool has_base = false;
  for (const Entry& weight : weights) {
    const LoraName name(weight.name);
    if (name.dict.starts_with("lora_")) adapters.insert(name.adapter);
    if (name.dict.starts_with("lora_embedding")) embeddings.insert(name.module);
    // An adapter's own file may have the base's embeddings and biases, but no layer's weight.
    has_base = has_base ||
               (name.module.ends_with(".base_layer.weight.") && is_in_numbered_layer(name.module));
  }
  if (adapters.size() > 1) {
    fail(Fault::kInvalid,
         "the source has the adapters {}. Leave all but one out, as with --only {}. A merge takes "
         "the result of that",
         quote_some(std::vector(adapters.begin(), adapters.end())),
         quote("!*." + *adapters.rbegin() + "*"));
  }
  if (adapters.empty()) return {};
  has_base = has_base || (!adapters.begin()->empty() && has_base_layers(weights));
  AdaptedModel model{{{*adapters.begin(), config}}};
  for (const Entry& weight : weights) {
    const LoraName name(weight.name);
    if (!name.dict.empty() || !has_base ||
        goes_with_adapter(name, embeddings, settings.value("bias", OrderedJson())))
      model.adapters[0].weights.push_back(renamed_to(weight, name.in_file()));
    if (name.dict.empty() && has_base) model.base.push_back(renamed_to(weight, name.in_base()));
  }
  find_ties(model.base);
  return model;
}

AdaptedModel split_by_record(const std::vector<Entry>& weights, const Record& record,
                             const std::string& config, Deriver& deriver) {
  const auto by_names = [&] {
    return split_by_names(weights, config.empty() ? record.adapters[0].config : config);
  };
  const auto is_recorded = [&](const Entry& one) { return record.names.contains(one.name); };
  if (!std::ranges::all_of(weights, is_recorded)) return by_names();
  const Catalog catalog(weights);
  AdaptedModel model{{}, entries_of(apply_views(catalog, kModel, record.to_base, deriver))};
  std::set<Identity> in_base;
  for (const Entry& entry : model.base) in_base.insert(identity_of(entry.item));
  const auto is_in_base = [&](const Entry& entry) {
    return in_base.contains(identity_of(entry.item));
  };
  for (const RecordedAdapter& one : record.adapters) {
    if (!one.problem.empty() && !model.base.empty() && model.base.size() < weights.size()) {
      fail(Fault::kInvalid,
           "the adapter {} cannot be exported, as {}. Load the step, and call save_pretrained",
           quote(one.name), printable(one.problem));
    }
    std::vector<Entry> own = entries_of(apply_views(catalog, kModel, one.to_file, deriver));
    if (std::ranges::all_of(own, is_in_base)) continue;
    const int64_t absent = count_views(one.to_file) - std::ssize(own);
    model.adapters.push_back({one.name, one.config, std::move(own), one.is_active, absent});
  }
  if (model.adapters.empty()) return by_names();  // They have been left out.
  if (!config.empty() && model.adapters.size() == 1) model.adapters[0].config = config;
  return model;
}

// Training changes these even in a frozen BatchNorm. PEFT does not save them, but loads them.
void add_running_statistics(Adapter& adapter, const std::vector<Entry>& weights) {
  for (const Entry& weight : weights_outside(adapter, weights)) {
    if (!weight.name.ends_with(".running_mean") && !weight.name.ends_with(".running_var")) continue;
    const LoraName name(weight.name);
    if (!name.dict.empty() || name.module.find(".original_module.") != std::string::npos) continue;
    const bool is_in_peft_model = key_in_model(weight.name).starts_with("base_model.");
    adapter.weights.push_back(renamed_to(weight, is_in_peft_model ? weight.name : name.in_file()));
  }
}

}  // namespace

bool has_base_layers(const std::vector<Entry>& weights) {
  return std::ranges::any_of(weights, [](const Entry& weight) {
    return weight.name.find(".base_layer.") != std::string::npos;
  });
}

void refuse_second_merge(const Adapter& adapter, const std::optional<Record>& record) {
  if (!record || !record->is_merged || !has_base_layers(adapter.weights)) return;
  fail(Fault::kInvalid,
       "the model was saved after merge_adapter, so the base's weights that go with the adapter "
       "have it in them already. For the whole model, pass --merge-adapter with no --base");
}

void add_embeddings(Adapter& adapter, const std::vector<Entry>& weights, int64_t tokens) {
  for (const Entry& weight : weights_outside(adapter, weights)) {
    const Dims& shape = weight.spec().shape;
    if (!shape.empty() && (shape[0] == tokens || shape == Dims{1, tokens}) &&
        !is_in_numbered_layer(weight.name))
      adapter.weights.push_back(renamed_to(weight, LoraName(weight.name).in_file()));
  }
}

std::vector<Entry> weights_outside(const Adapter& adapter, const std::vector<Entry>& weights) {
  std::set<std::string_view> in_file;
  for (const Entry& weight : adapter.weights) in_file.insert(weight.name);
  std::vector<Entry> others;
  for (const Entry& weight : weights) {
    if (!in_file.contains(LoraName(weight.name).in_file())) others.push_back(weight);
  }
  return others;
}

bool is_adapter_config(Store& store, const std::string& path) {
  if (path.empty()) return false;
  if (!store.status(path).value_or(FileStatus()).is_folder)
    return file_name_of(path) == kAdapter.config;
  return store.status(join_path(path, kAdapter.config)) &&
         !store.status(join_path(path, kNamings[0].config));
}

AdaptedModel split_adapters(const std::vector<Entry>& weights, const std::optional<Record>& record,
                            const std::string& config, Deriver& deriver) {
  AdaptedModel model = record && !record->adapters.empty()
                           ? split_by_record(weights, *record, config, deriver)
                           : split_by_names(weights, config);
  for (Adapter& adapter : model.adapters) add_running_statistics(adapter, weights);
  return model;
}

}  // namespace shardkeep::hf
