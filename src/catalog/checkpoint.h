// An open checkpoint of any format.
#pragma once

#include <optional>

#include "base/log.h"
#include "engine/source.h"
#include "guide/join.h"
#include "guide/selection.h"

namespace shardkeep {

// Something that the user of a checkpoint should know. refusals.h says which notes stop what.
struct Note {
  std::string key;  // The top-level key that it is about; empty for all.
  std::string text;
  bool is_gap = false;  // What is under the key is incomplete or may be wrong.
  // What a gap lacks. If empty, all under the key is in doubt, and `text` says what to do.
  std::vector<std::string> names;
  bool is_damage = false;  // If false, the files may well be as they were written.
  // Allowing this risk lifts the note. Until then it stops a conversion, even if it is no gap.
  std::optional<Risk> risk;
};

// What an export must know of weights that have had an adapter merged into them.
struct Merge {
  std::string config_folder;                // Where the base has a config, for a source with none.
  std::vector<std::string> config_changes;  // The keys that the config gets, as JSON objects.
  std::string adapter_folder;  // Its small files take the place of those beside the config.
  bool needs_check = false;    // The names or shapes may no longer be those of the config's class.
};

// Thread-safe. Opening reads no tensor data, but for a few values by which a reader checks files.
struct Checkpoint {
  std::string format;
  std::string path;        // The step's folder, or the file.
  std::string given_path;  // The path by which it was opened, such as its run's.
  std::string identity;    // Tells this save from another of the same step, where the format can.
  std::optional<int64_t> step;
  int world_size = 1;
  Catalog catalog;
  Sources sources;
  // Each verifies a file or a part of one that `sources` does not list, and throws on damage.
  std::vector<std::function<void()>> metadata_checks;
  std::shared_ptr<const Lock> pin;  // Keeps retention from deleting the step.
  // Other checkpoints whose files are among `sources` too, as an adapter's are in a merged model.
  std::vector<std::shared_ptr<const Checkpoint>> ingredients;

  std::vector<Note> notes;
  Risks allowed;                       // The risks that the user has allowed.
  std::vector<std::string> unchecked;  // What the format gives no means to verify, beyond the data.
  std::vector<SecondCopy> second_copies;
  // Top-level keys, and the names that the files have for them.
  std::vector<std::pair<std::string, std::string>> spellings;
  // The format may store only one name of a tied tensor, and not mention the others.
  bool drops_ties = false;

  // The reader sets these three. With `shards`, the catalog is empty until a guide has joined them.
  std::shared_ptr<const Shards> shards;
  std::optional<GuideText> own_guide;
  Sizes sizes;  // Opening adds those of a config.
  // The guide in force. Null if there is none, or if it has renamed what it speaks of.
  std::shared_ptr<const Guide> guide;
  std::vector<LeftOut> left_out;
  bool is_translated = false;  // A guide's renames have been applied.
  bool is_selected = false;    // Names have been left out or changed by a Selection.

  // Set if optimizer state is left out that the order of the trained parameters might give names.
  std::function<Checkpoint(const std::vector<std::string>& trained)> open_in_order;
  // Set if it was translated for a live model: reads the config and the tokenizer, by name.
  std::function<std::vector<std::pair<std::string, std::string>>()> model_files;

  std::optional<Merge> merge;  // Set if an adapter has been merged into the weights.

  // The `quantization_config` of the model's config, as JSON. Empty if there is none.
  std::string quantization;
  bool is_dequantized = false;  // Its quantized weights have been replaced by their values.

  // Logs the notes that are about all, or about one of `keys`.
  void log_notes(std::span<const std::string> keys, const Log& log) const;
};

std::vector<std::string> top_level_keys(const Catalog& catalog);

Checkpoint select(Checkpoint checkpoint, const Selection& selection);

// Returns the checkpoint with the files' own spelling for each top-level key that `keys` spells
// that way too. Returns nothing if there is no such key.
std::optional<Checkpoint> spelled_as(const Checkpoint& checkpoint,
                                     std::span<const std::string> keys);

}  // namespace shardkeep
