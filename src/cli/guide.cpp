// shardkeep guide: the guide in force, or a suggested one.
#include "base/text.h"
#include "cli/commands.h"
#include "open/formats.h"
#include "tools/suggest_guide.h"

namespace shardkeep::cli {

Status guide(const std::string& path, const Common& common) {
  const auto& store = common.store;
  if (path.empty()) {
    for (const std::string& name : builtin_guide_names()) fmt::print("{}\n", name);
    return kSuccess;
  }
  std::string text;
  if (const auto builtin = builtin_guide(path); builtin && !store->status(path)) {
    text = builtin->text;
  } else {
    const Checkpoint checkpoint =
        open_checkpoint(store, path, guide_options_of(common.guide, GuideOptions::kOwnNames));
    for (const Note& note : checkpoint.notes) {
      if (note.names.empty()) fmt::print(stderr, "shardkeep: {}\n", note.text);
    }
    text = suggest_guide(checkpoint);
  }
  for (std::string_view rest = text; !rest.empty();
       rest.remove_prefix(std::min(rest.find('\n'), rest.size() - 1) + 1))
    fmt::print("{}\n", printable(rest.substr(0, rest.find('\n'))));
  return kSuccess;
}

}  // namespace shardkeep::cli
