#include "formats/hf/small_files.h"

#include <algorithm>
#include <array>

#include "catalog/builder.h"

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

bool has_file(const SmallFiles& files, std::string_view name) {
  return std::ranges::count(files, name, &SmallFiles::value_type::first) > 0;
}

}  // namespace

SmallFiles small_files_in(Store& store, const std::string& folder) {
  SmallFiles found;
  if (folder.empty()) return found;
  for (const std::string& name : store.list(folder)) {
    if (std::ranges::count(kBesideConfig, name) > 0 || is_model_code(name))
      found.emplace_back(name, read_small_file(store, join_path(folder, name)));
  }
  return found;
}

void add_missing(SmallFiles& files, SmallFiles more) {
  const bool has_tokenizer = has_file(files, "tokenizer_config.json");
  for (auto& [name, text] : more) {
    if (!has_file(files, name) && !(has_tokenizer && is_of_tokenizer(name)))
      files.emplace_back(std::move(name), std::move(text));
  }
}

}  // namespace shardkeep::hf
