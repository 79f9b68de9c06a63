#include "formats/hf/config.h"

#include "catalog/attachments.h"
#include "catalog/builder.h"
#include "formats/hf/quantization.h"
#include "formats/hf/record.h"
#include "formats/torch/ranks.h"

namespace shardkeep::hf {
namespace {

// The places where a config has the size of its vocabulary, the text model's first.
std::vector<OrderedJson::json_pointer> vocabulary_places(const OrderedJson& config) {
  std::vector<OrderedJson::json_pointer> places;
  for (const char* text : {"/text_config/vocab_size", "/vocab_size"}) {
    const OrderedJson::json_pointer place(text);
    if (config.contains(place) && config[place].is_number_integer()) places.push_back(place);
  }
  return places;
}

void add_absent(OrderedJson& config, const OrderedJson& keys) {
  for (const auto& [key, value] : keys.items()) {
    if (config.contains(key) && config[key].is_object() && value.is_object()) {
      if (key.find("rope") == std::string::npos) add_absent(config[key], value);
    } else if (config.value(key, OrderedJson()).is_null()) {
      config[key] = value;
    }
  }
}

// Without the keys that say nothing of names and shapes.
std::string essence_of(const std::string& config, bool with_class) {
  Json json = parse_json(dump_json(json_object_in(config).value_or(OrderedJson::object())));
  for (const char* key :
       {"dtype", "torch_dtype", "transformers_version", "_name_or_path", "use_cache"})
    json.erase(key);
  if (!with_class) json.erase("architectures");
  return dump_json(json);
}

}  // namespace

OrderedJson setting_in(const std::string& config, const char* key) {
  return json_object_in(config).value_or(OrderedJson::object()).value(key, OrderedJson());
}

std::string text_in(const std::string& config, const char* pointer) {
  const OrderedJson json = json_object_in(config).value_or(OrderedJson::object());
  const OrderedJson::json_pointer place(pointer);
  return json.contains(place) && json[place].is_string() ? json[place].get<std::string>() : "";
}

Config::Config(Store& store, const Checkpoint& source, const std::string& given,
               const Naming& naming)
    : store_(store), name_(naming.config) {
  if (const Attachments* files = attachments_of_model(source)) {
    attached_ = *files;
    sources_ = source.sources;
    if (files->contains(name_)) recorded_ = read_attachment(sources_, name_, files->at(name_));
  }
  find(source, given);
  if (!source.merge) return;
  adapter_folder_ = source.merge->adapter_folder;
  for (const std::string& keys : source.merge->config_changes) set_keys(keys);
}

bool Config::edit(const std::function<void(OrderedJson&)>& change) {
  auto json = json_object_in(text_);
  if (!json) return false;
  const std::string before = dump_json(*json);
  change(*json);
  if (dump_json(*json) == before) return false;
  text_ = dump_json(*json, 2) + "\n";
  return true;
}

void Config::find(const Checkpoint& source, const std::string& given) {
  if (!given.empty()) {
    const auto status = store_.status(given);
    std::string path = status && status->is_folder ? join_path(given, name_) : given;
    const std::string adapters = join_path(given, kAdapter.config);
    if (path != given && !store_.status(path) && store_.status(adapters)) path = adapters;
    if (!store_.status(path)) fail(Fault::kNotFound, "{} does not exist", quote(path));
    if (!try_path(path, true))
      fail(Fault::kInvalid, "{} is no JSON object, so no config", quote(path));
  } else if (!try_path(join_path(source.path, name_), false) && source.format != "hf") {
    // verl and SkyRL keep the model's files, and those of its adapter, in folders of their own.
    const bool has_ranks = source.format == torch::kRanksFormat;
    for (const char* inner : {"huggingface", "lora_adapter"}) {
      if (has_ranks && !is_found())
        try_path(join_path(join_path(source.path, inner), name_), false);
    }
    if (has_ranks && !is_found() && name_.starts_with("adapter"))
      std::tie(path_, text_) = torch::lora_config(store_, source);
    if (!is_found()) try_path(join_path(parent_of(source.path), name_), false);
  }
  if (!is_found() && source.merge && !source.merge->config_folder.empty())
    try_path(join_path(source.merge->config_folder, name_), false);
  if (recorded_ && given.empty() && source.format != "hf") {
    is_recorded_ = true;
    path_ = source.path;
    text_ = *recorded_;
  }
  text_ = without_stale_quantization(std::move(text_), source);
}

bool Config::try_path(const std::string& path, bool given) {
  const auto status = store_.status(path);
  if (!status || status->is_folder) return false;
  std::string text = read_small_file(store_, path);
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";  // transformers would refuse it.
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  // Many other programs have a config.json too.
  const auto has = [&](const char* key) {
    return text.find(json_string(key)) != std::string::npos;
  };
  if (given ? text.find_first_not_of(" \t\r\n") != text.find('{')
            : !has("model_type") && !has("peft_type") && !has("_class_name") &&
                  !has("pretrained_cfg")) {
    return false;
  }
  path_ = path;
  folder_ = parent_of(path);
  text_ = std::move(text);
  // Paddle's configs leave out this key when it is true, but transformers has another default.
  if (is_paddles()) edit([](OrderedJson& json) { json.emplace("tie_word_embeddings", true); });
  return true;
}

std::optional<DType> Config::dtype() const { return find_dtype(text_in(text_, "/dtype")); }

int64_t Config::vocabulary() const {
  const OrderedJson json = json_object_in(text_).value_or(OrderedJson::object());
  const auto places = vocabulary_places(json);
  return places.empty() ? 0 : json[places[0]].get<int64_t>();
}

std::string Config::vocabulary_keys(int64_t size) const {
  OrderedJson keys = OrderedJson::object();
  for (const auto& place : vocabulary_places(json_object_in(text_).value_or(keys)))
    keys[place] = size;
  return dump_json(keys);
}

bool Config::is_paddles() const {
  return text_.find("\"paddlenlp_version\"") != std::string::npos ||
         text_.find("\"paddleformers_version\"") != std::string::npos;
}

std::string Config::model_type() const { return text_in(text_, "/model_type"); }

bool Config::forbids_ties() const { return setting_in(text_, "tie_word_embeddings") == false; }

bool Config::has(const char* key) const { return !setting_in(text_, key).is_null(); }

bool Config::is_like_recorded() const {
  const bool with_class = has("architectures");
  return is_recorded_ ||
         (recorded_ && essence_of(*recorded_, with_class) == essence_of(text_, with_class));
}

std::vector<std::string> Config::other_heads() const {
  std::vector<std::string> changes;
  const auto flat = [](const std::string& text) {
    return json_object_in(text).value_or(OrderedJson::object()).flatten();
  };
  const OrderedJson given = flat(text_);
  const OrderedJson recorded = flat(recorded_.value_or("{}"));
  for (const auto& [key, value] : recorded.items()) {
    if (key.find("head") != std::string::npos && value.is_number_integer() && given.contains(key) &&
        given[key].is_number_integer() && given[key] != value) {
      changes.push_back(fmt::format("{}={}, where the saved model had {}", printable(key.substr(1)),
                                    dump_json(given[key]), dump_json(value)));
    }
  }
  return changes;
}

bool Config::set_keys(const std::string& keys) {
  return edit([&](OrderedJson& json) { json.update(parse_json<OrderedJson>(keys), true); });
}

void Config::add_keys(const std::string& keys) {
  edit([&](OrderedJson& json) { add_absent(json, parse_json<OrderedJson>(keys)); });
}

void Config::tell_origin(const Conversion& conversion) const {
  if (is_recorded_) return;
  if (is_found()) return conversion.log(Level::kInfo, "the config is from " + quote(path_));
  conversion.log(
      Level::kWarning,
      fmt::format("the source has no {0}, so the weights are not checked. from_pretrained "
                  "needs one: pass --config, or put the model's {0} into {1}",
                  name_, quote(conversion.path)));
}

SmallFiles Config::files(std::optional<DType> dtype) const {
  SmallFiles found;
  if (is_found()) found.emplace_back(name_, text_);
  if (auto json = json_object_in(text_); json && dtype && json->contains("model_type")) {
    // The key was renamed in transformers 4.56.
    if (!json->contains("dtype") || json->contains("torch_dtype"))
      (*json)["torch_dtype"] = name_of(*dtype);
    (*json)["dtype"] = name_of(*dtype);
    found[0].second = dump_json(*json, 2) + "\n";
  }
  SmallFiles attached;
  for (const auto& [file, item] : attached_) {
    // An adapter's folder has only the tokenizer's files, and a model's has no adapter's config.
    const bool is_config = file == kAdapter.config || file == kNamings[0].config ||
                           (name_ == kAdapter.config && file == "generation_config.json");
    if (!is_config && file != kRecordFile && file != kMegatronSizesFile &&
        naming_of(file) == nullptr)
      attached.emplace_back(file, read_attachment(sources_, file, item));
  }
  add_missing(found, small_files_in(store_, adapter_folder_));
  if (is_recorded_) add_missing(found, attached);
  add_missing(found, small_files_in(store_, folder_));
  add_missing(found, attached);
  return found;
}

}  // namespace shardkeep::hf
