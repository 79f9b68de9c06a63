#include "open/torchtitan_guide.h"

#include "formats/hf/config.h"
#include "guide/subjects.h"
#include "guide/translate.h"

namespace shardkeep {

GuideOptions with_torchtitan_guide(Store& store, const Checkpoint& checkpoint,
                                   GuideOptions options) {
  if (options.target_naming != GuideOptions::kHuggingFace || options.guide || checkpoint.own_guide)
    return options;
  const hf::Config config(store, checkpoint, options.config_path);
  auto text = builtin_guide("torchtitan-" + config.model_type());
  if (!text) return options;
  const std::vector<Entry>& entries = checkpoint.catalog.entries();
  const std::vector<std::string> parameters = Subjects(entries).parameters();
  const int64_t leaning = leaning_left(entries, Guide(*text, {}, {}, parameters));
  if (2 * leaning > std::ssize(parameters)) options.guide = std::move(text);
  return options;
}

}  // namespace shardkeep
