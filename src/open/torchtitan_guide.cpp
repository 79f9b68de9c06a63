#include "open/torchtitan_guide.h"

#include "formats/hf/config.h"
#include "guide/subjects.h"
#include "guide/translate.h"

namespace shardkeep {

GuideOptions with_torchtitan_guide(Store& store, Checkpoint& checkpoint, GuideOptions options) {
  if (options.target_naming != GuideOptions::kHuggingFace || options.guide || checkpoint.own_guide)
    return options;
  const std::vector<Entry>& entries = checkpoint.catalog.entries();
  const std::vector<std::string> parameters = Subjects(entries).parameters();
  const auto leaning = [&](const std::optional<GuideText>& text) {
    return text ? leaning_left(entries, Guide(*text, {}, {}, parameters)) : 0;
  };
  // The names come first, because the config of any other checkpoint may be an adapter's.
  if (leaning(builtin_guide("torchtitan-decoder")) <= 0) return options;
  const hf::Config config(store, checkpoint, options.config_path);
  auto text = builtin_guide("torchtitan-" + config.model_type());
  if (!text || 2 * leaning(text) <= std::ssize(parameters)) return options;
  checkpoint.notes.push_back(
      {"model", fmt::format("the names are torchtitan's, so {} applies", text->origin)});
  options.guide = std::move(text);
  return options;
}

}  // namespace shardkeep
