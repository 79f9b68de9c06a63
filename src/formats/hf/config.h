// The config of a model that is exported, and the small files that go with it.
#pragma once

#include "base/json.h"
#include "formats/hf/folder.h"
#include "formats/hf/small_files.h"

namespace shardkeep::hf {

// Returns null if the config has no such key.
OrderedJson setting_in(const std::string& config, const char* key);
// Returns the string at a JSON pointer; empty if the config has none there.
std::string text_in(const std::string& config, const char* pointer);

class Config {
 public:
  // Reads the config at `given`, or else the one that the source's model was saved with, or else
  // one beside the source. Fails if `given` leads to none.
  Config(Store& store, const Checkpoint& source, const std::string& given,
         const Naming& naming = kNamings[0]);

  bool is_found() const { return !path_.empty(); }
  const std::string& path() const { return path_; }
  const std::string& text() const { return text_; }
  // Returns whether `change` has changed anything. If not, the text stays as it was typed.
  bool edit(const std::function<void(OrderedJson&)>& change);
  bool is_recorded() const { return is_recorded_; }
  // Whether it describes the same model as the one that the source has recorded.
  bool is_like_recorded() const;
  // The numbers and sizes of heads in which it differs from that one. No shape may show them.
  std::vector<std::string> other_heads() const;
  bool has(const char* key) const;
  // These take a JSON object. The first overwrites keys, and returns whether any has changed.
  // The second only adds keys.
  bool set_keys(const std::string& keys);
  void add_keys(const std::string& keys);
  // Says where an export's config is from, or that it has none.
  void tell_origin(const Conversion& conversion) const;
  // The result is empty if it has none.
  std::string model_type() const;
  // Whether it says that the model has no tied embeddings.
  bool forbids_ties() const;
  // The dtype in which the model computes.
  std::optional<DType> dtype() const;
  // The size of the vocabulary, or of its text model's; 0 if the config has none.
  int64_t vocabulary() const;
  // The keys that give it another size.
  std::string vocabulary_keys(int64_t size) const;
  // Whether PaddleNLP or PaddleFormers wrote it.
  bool is_paddles() const;
  // Returns the names and texts of the files to export: the config, with `dtype` put in, and the
  // tokenizer's and other files from beside it or from the source's model.
  SmallFiles files(std::optional<DType> dtype) const;

 private:
  void find(const Checkpoint& source, const std::string& given);
  bool try_path(const std::string& path, bool given);

  Store& store_;
  std::string name_;
  Attachments attached_;  // Those of the source's model, which are in `sources_`.
  Sources sources_;
  std::optional<std::string> recorded_;
  bool is_recorded_ = false;
  std::string folder_;  // Where the config's file is, if any was found.
  std::string path_;
  std::string text_;
  std::string adapter_folder_;  // Its small files take the place of those beside the config.
};

}  // namespace shardkeep::hf
