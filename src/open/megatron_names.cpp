#include "open/megatron_names.h"

#include "catalog/attachments.h"
#include "formats/hf/config.h"
#include "formats/hf/record.h"
#include "guide/subjects.h"
#include "guide/translate.h"
#include "open/formats.h"
#include "open/megatron_settings.h"

namespace shardkeep {
namespace {

const Item* recorded_megatron_sizes(const Checkpoint& checkpoint) {
  const Attachments* files = hf::attachments_of_model(checkpoint);
  if (files == nullptr || !files->contains(hf::kMegatronSizesFile)) return nullptr;
  return &files->at(hf::kMegatronSizesFile);
}

// The guide's refusals speak of Megatron's names, which a translation sees only when it reads them.
void check_meanings(const Checkpoint& translated) {
  for (const std::string& parameter : Subjects(translated.catalog.entries()).parameters()) {
    const Rule* rule = translated.guide ? translated.guide->layout_of(parameter) : nullptr;
    if (rule != nullptr && rule->verb == Verb::kRefuse) {
      fail(Fault::kInvalid, "the Megatron model's {} cannot be filled from {}, as {}",
           quote(parameter), quote(translated.path), refusal_by(*rule));
    }
  }
}

}  // namespace

bool has_megatron_names(const Checkpoint& checkpoint) {
  return format_named(checkpoint.format).target_naming == GuideOptions::kMegatron ||
         recorded_megatron_sizes(checkpoint) != nullptr;
}

std::optional<std::string> megatron_record(const Checkpoint& checkpoint) {
  const Item* file = recorded_megatron_sizes(checkpoint);
  if (file == nullptr) return std::nullopt;
  return read_attachment(checkpoint.sources, hf::kMegatronSizesFile, *file);
}

void take_megatron_sizes(Checkpoint& checkpoint) {
  const auto record = megatron_record(checkpoint);
  if (!record) return;
  checkpoint.sizes.merge(sizes_in(*record, checkpoint.path));
  if (!checkpoint.own_guide) checkpoint.own_guide = builtin_guide("megatron");
}

void forget_megatron_sizes(std::vector<Entry>& entries) {
  std::map<std::shared_ptr<const Attachments>, std::shared_ptr<const Attachments>> changed;
  for (Entry& entry : entries) {
    if (!entry.attachments || !entry.attachments->contains(hf::kMegatronSizesFile)) continue;
    auto& others = changed[entry.attachments];
    if (!others) {
      Attachments files = *entry.attachments;
      files.erase(hf::kMegatronSizesFile);
      others = std::make_shared<const Attachments>(std::move(files));
    }
    entry.attachments = others;
  }
}

std::optional<Checkpoint> with_megatron_names(const std::shared_ptr<Store>& store,
                                              const Checkpoint& checkpoint,
                                              const std::string& record) {
  if (checkpoint.is_translated || has_megatron_names(checkpoint)) return std::nullopt;
  const auto config = std::make_shared<hf::Config>(*store, checkpoint, "");
  const auto text = builtin_guide(config->model_type());
  if (!text) return std::nullopt;
  const Guide guide(*text);
  if (guide.namings().empty() || guide.namings()[0] != "megatron" ||
      leaning_left(checkpoint.catalog.entries(), guide) >= 0)
    return std::nullopt;
  const Sizes sizes = sizes_in(record, "the model");
  Sizes configured = sizes_in(config->text(), config->path());
  check_same_heads(checkpoint, configured, sizes);
  Checkpoint translated = checkpoint;
  translated.sizes.merge(configured);
  translated.sizes.merge(Sizes(sizes));
  if (const auto difference = differing_setting(record, config->text())) {
    translated.notes.push_back(
        {.key = "model",
         .text = fmt::format("the Megatron model's {}. So it computes something else than {}",
                             *difference, quote(checkpoint.path)),
         .is_gap = true,
         .risk = Risk::kOtherModel});
  }
  apply_guide(
      *store, translated,
      {.guide = text, .target_naming = GuideOptions::kMegatron, .allowed = checkpoint.allowed});
  check_meanings(translated);
  translated.model_files = [store, config] { return config->files(std::nullopt); };
  return translated;
}

}  // namespace shardkeep
