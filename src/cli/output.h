// Output that the commands share. For source files only, as it includes the JSON library.
#pragma once

#include "base/json.h"
#include "catalog/checkpoint.h"

namespace shardkeep::cli {

// In ASCII, so that a name cannot hold a control character for the terminal.
inline void print_json(const OrderedJson& json) { fmt::print("{}\n", dump_json(json, 2)); }

inline void print_notes(const Checkpoint& checkpoint, bool with_gaps = true) {
  for (const Note& note : checkpoint.notes) {
    if (with_gaps || !note.is_gap) fmt::print(stderr, "shardkeep: {}\n", note.text);
  }
}

inline OrderedJson or_null(const std::optional<int64_t>& number) {
  return number ? OrderedJson(*number) : OrderedJson();
}

inline OrderedJson or_null(const std::string& text) {
  return text.empty() ? OrderedJson() : OrderedJson(text);
}

}  // namespace shardkeep::cli
