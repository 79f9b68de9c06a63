// An open checkpoint of any format.
#pragma once

#include <optional>

#include "base/log.h"
#include "engine/source.h"
#include "guide/join.h"
#include "guide/selection.h"

namespace shardkeep {

// Something that whoever uses a checkpoint should know. refusals.h has what the kinds stop.
struct Note {
  std::string key;  // The top-level key that it is about; empty for all.
  std::string text;
  bool is_gap = false;  // What is under the key cannot be had whole and right.
  // Of a gap: what is missing. With none, all under the key is in doubt, and `text` has the way
  // out.
  std::vector<std::string> names;
  bool is_damage = false;  // Otherwise the files may be as they were written.
  // What lifts it. A note that has one stops a conversion, even if it is no gap.
  std::optional<Risk> risk;
};

// Opening reads no tensor data, but for a few values by which a reader checks the files.
// Thread-safe.
struct Checkpoint {
  std::string format;
  std::string path;        // The step's folder, or the file.
  std::string given_path;  // That by which it was opened, such as its run's.
  std::string identity;    // Tells this save from another of the same step, where the format can.
  std::optional<int64_t> step;
  int world_size = 1;
  Catalog catalog;
  Sources sources;
  // Each verifies a file or a part of one that `sources` does not list, and throws on damage.
  std::vector<std::function<void()>> metadata_checks;
  std::shared_ptr<const Lock> pin;  // Keeps retention away.

  std::vector<Note> notes;
  Risks allowed;                       // By whoever opened it.
  std::vector<std::string> unchecked;  // What the format gives no means to verify, beyond the data.
  std::vector<SecondCopy> second_copies;
  // Top-level keys, and the names that the files have for them.
  std::vector<std::pair<std::string, std::string>> spellings;
  // Of tied tensors only one name may be stored, with no word of the others.
  bool drops_ties = false;

  // From its reader. With `shards`, the catalog is empty until a guide has joined them.
  std::shared_ptr<const Shards> shards;
  std::optional<GuideText> own_guide;
  Sizes sizes;  // Those of a config are added.
  // The guide in force. Null if there is none, or if it has renamed what it speaks of.
  std::shared_ptr<const Guide> guide;
  std::vector<LeftOut> left_out;
  bool is_translated = false;  // By a guide's renames.

  // Logs the notes that are about all, or about one of `keys`.
  void log_notes(std::span<const std::string> keys, const Log& log) const;
};

std::vector<std::string> top_level_keys(const Catalog& catalog);

Checkpoint select(Checkpoint checkpoint, const Selection& selection);

// For someone whose top-level keys are `keys`: the checkpoint with the files' own spelling wherever
// they use that. Nothing if they use none.
std::optional<Checkpoint> spelled_as(const Checkpoint& checkpoint,
                                     std::span<const std::string> keys);

}  // namespace shardkeep
