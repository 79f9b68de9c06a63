#include "formats/hf/config.h"

#include "base/json.h"
#include "catalog/builder.h"
#include "formats/hf/quantization.h"
#include "formats/torch/ranks.h"

namespace shardkeep::hf {
namespace {

constexpr std::array kBesideConfig = {"generation_config.json",
                                      "tokenizer.json",
                                      "tokenizer_config.json",
                                      "tokenizer.model",
                                      "spiece.model",
                                      "sentencepiece.bpe.model",
                                      "vocab.json",
                                      "vocab.txt",
                                      "merges.txt",
                                      "added_tokens.json",
                                      "special_tokens_map.json",
                                      "chat_template.jinja",
                                      "preprocessor_config.json",
                                      "processor_config.json",
                                      "source.spm",
                                      "target.spm",
                                      "spm.model",
                                      "sentencepiece.model",
                                      "bpe.codes",
                                      "normalizer.json",
                                      "chat_template.json",
                                      "video_preprocessor_config.json",
                                      "quantize_config.json",
                                      "quant_config.json",
                                      "hf_quant_config.json"};

// The code of a model that transformers does not have.
bool is_model_code(const std::string& name) {
  constexpr std::array kPrefixes = {"modeling_", "configuration_", "tokenization_", "processing_",
                                    "image_processing_"};
  return name.ends_with(".py") && std::ranges::any_of(kPrefixes, [&](const char* prefix) {
           return name.starts_with(prefix);
         });
}

bool is_of_tokenizer(const std::string& name) {
  return name != "generation_config.json" && !name.ends_with("processor_config.json") &&
         !is_model_code(name);
}

// Returns null if the config has no such key.
OrderedJson setting_in(const std::string& config, const char* key) {
  return json_object_in(config).value_or(OrderedJson::object()).value(key, OrderedJson());
}

}  // namespace

Config::Config(Store& store, const Checkpoint& source, const std::string& given,
               const Naming& naming)
    : store_(store), name_(naming.config) {
  find(source, given);
  if (source.is_merged) follow_merge(source);
}

void Config::follow_merge(const Checkpoint& source) {
  for (const auto& adapter : source.ingredients) {
    const bool is_file = !store_.status(adapter->path).value_or(FileStatus()).is_folder;
    adapter_folder_ = is_file ? parent_of(adapter->path) : adapter->path;
  }
  auto json = json_object_in(text_);
  if (!json || source.sizes.empty()) return;
  const auto follow = [&](OrderedJson& settings) {
    if (source.sizes.contains("vocab_size") && settings.contains("vocab_size"))
      settings["vocab_size"] = source.sizes.at("vocab_size");
    if (source.sizes.contains("tie_word_embeddings"))
      settings["tie_word_embeddings"] = source.sizes.at("tie_word_embeddings") != 0;
  };
  follow(*json);
  if (json->value("text_config", OrderedJson()).is_object()) follow((*json)["text_config"]);
  text_ = dump_json(*json, 2) + "\n";
}

void Config::find(const Checkpoint& source, const std::string& given) {
  if (!given.empty()) {
    const auto status = store_.status(given);
    const std::string path = status && status->is_folder ? join_path(given, name_) : given;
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
            : !has("model_type") && !has("peft_type") && !has("_class_name")) {
    return false;
  }
  path_ = path;
  text_ = std::move(text);
  // Paddle's configs leave out this key when it is true, but transformers has another default.
  if (auto json = json_object_in(text_);
      json && is_paddles() && json->emplace("tie_word_embeddings", true).second)
    text_ = dump_json(*json, 2) + "\n";
  return true;
}

std::optional<DType> Config::dtype() const {
  const OrderedJson name = setting_in(text_, "dtype");
  return name.is_string() ? find_dtype(name.get<std::string>()) : std::nullopt;
}

int64_t Config::vocabulary() const {
  const OrderedJson size = setting_in(text_, "vocab_size");
  return size.is_number_integer() ? size.get<int64_t>() : 0;
}

bool Config::is_paddles() const {
  return text_.find("\"paddlenlp_version\"") != std::string::npos ||
         text_.find("\"paddleformers_version\"") != std::string::npos;
}

std::string Config::model_type() const {
  const OrderedJson type = setting_in(text_, "model_type");
  return type.is_string() ? type.get<std::string>() : "";
}

bool Config::forbids_ties() const { return setting_in(text_, "tie_word_embeddings") == false; }

std::vector<std::pair<std::string, std::string>> Config::files(std::optional<DType> dtype) const {
  if (!is_found()) return {};
  std::vector<std::pair<std::string, std::string>> found = {{name_, text_}};
  if (auto json = json_object_in(text_); json && dtype && json->contains("model_type")) {
    // The key was renamed in transformers 4.56.
    if (!json->contains("dtype") || json->contains("torch_dtype"))
      (*json)["torch_dtype"] = name_of(*dtype);
    (*json)["dtype"] = name_of(*dtype);
    found[0].second = dump_json(*json, 2) + "\n";
  }
  std::map<std::string, std::string> paths;
  for (const std::string& folder : {parent_of(path_), adapter_folder_}) {
    if (folder.empty()) continue;
    const std::vector<std::string> names = store_.list(folder);
    // The files of two tokenizers are never mixed.
    if (std::ranges::count(names, "tokenizer_config.json") > 0)
      std::erase_if(paths, [](const auto& path) { return is_of_tokenizer(path.first); });
    for (const std::string& name : names) {
      if (std::ranges::count(kBesideConfig, name) > 0 || is_model_code(name))
        paths[name] = join_path(folder, name);
    }
  }
  for (const auto& [name, path] : paths) found.emplace_back(name, read_small_file(store_, path));
  return found;
}

}  // namespace shardkeep::hf
