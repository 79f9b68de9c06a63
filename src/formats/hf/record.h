// What an export knows of a model: the record of a live save, or the answer of transformers.
// docs/format.md describes it.
#pragma once

#include <map>

#include "export/conversion.h"
#include "formats/hf/names.h"

namespace shardkeep::hf {

constexpr const char* kRecordFile = "record";
// In its place, a live Megatron model has its sizes attached.
constexpr const char* kMegatronSizesFile = "megatron";

struct RecordedAdapter {
  std::string name;
  std::string config;
  std::string to_file;  // Views.
  std::string problem;  // Why it has no views, as a clause.
  bool is_active = false;
};

// Its names begin with kModel, and are those of the model's state_dict. Views are for kModel too.
struct Record {
  std::string prefix;  // What the names had after kModel when they were saved.
  std::string class_name;
  std::map<std::string, Dims> shapes;       // Empty if they are not known.
  std::set<std::string> optional;           // from_pretrained does not miss these,
  std::set<std::string> unsaved;            // and save_pretrained leaves these out.
  std::map<std::string, std::string> ties;  // Each name that it leaves out, and the one it keeps.
  std::string to_files = "[]";
  // By the model's dtype, the names that stay in fp32, also as files have them.
  std::map<DType, std::set<std::string>> fp32;
  // JSON objects for the config: keys to set, keys to add, and keys that say that it has no ties.
  std::string config_keys = "{}";
  std::string older_keys = "{}";
  std::string untying_keys = "{}";

  // Only in an answer, and about the names that were asked about.
  std::string from_files = "[]";
  std::set<std::string> ignored;
  std::set<std::string> other_parts;

  // Only for a model with adapters.
  std::vector<RecordedAdapter> adapters;
  std::set<std::string> names;  // All that the saving rank had. A pipeline stage has only some.
  std::string remark;           // For the export of an adapter to log.
  std::string to_base = "[]";
  std::vector<std::string> trained_in_base;
  bool is_merged = false;  // The base's weights had the adapters in them.
};

// The attachments of the checkpoint's model; null if it has none.
const Attachments* attachments_of_model(const Checkpoint& checkpoint);

// Returns the record that the model's tensors were saved with, and takes its prefix off the names
// in `weights`. Returns nothing if there is none, or if `weights` has more than that one model.
std::optional<Record> take_record(const Checkpoint& source, std::vector<Entry>& weights);

struct Answer {
  std::optional<Record> record;
  std::string problem;     // Why there is none.
  bool is_misfit = false;  // The problem is that transformers would refuse the weights.
};

// Asks the transformers that is installed beside the program. `are_files` says that the names are
// known to be those of files, and not of a state_dict.
Answer ask_transformers(const std::string& config, const std::vector<Entry>& weights,
                        bool are_files, const IoOptions& io);

}  // namespace shardkeep::hf
