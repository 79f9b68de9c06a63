// Writes a checkpoint in another format.
#pragma once

#include "open/formats.h"

namespace shardkeep {

// Fails if there is none of that name.
const Format& writable_format(std::string_view name);

// Refuses an output that would be wrong or incomplete, or would harm the source. Checks the CRCs of
// what it reads.
void convert(Conversion conversion, std::string_view format);

// What a conversion would make of a tensor.
struct DryRunRow {
  std::string name;
  std::optional<Spec> spec;  // Unset if it is left out.
  std::string history;       // How it comes about, or why it does not.
  bool is_gap = false;       // It is missing, so the conversion would fail.
};

// Writes nothing, and logs what `convert` would about the source.
std::vector<DryRunRow> dry_run(Conversion conversion, std::string_view format);

}  // namespace shardkeep
