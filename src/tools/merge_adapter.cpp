#include "tools/merge_adapter.h"

#include "base/json.h"
#include "catalog/dequantize.h"
#include "catalog/ingredient.h"
#include "catalog/quantization.h"
#include "catalog/refusals.h"
#include "formats/hf/config.h"
#include "formats/hf/lora.h"
#include "formats/hf/tied_head.h"
#include "open/formats.h"
#include "store/url.h"

namespace shardkeep {
namespace {

std::string adapter_config_of(Store& store, const Checkpoint& source) {
  const hf::Naming& naming = *hf::naming_of("adapter_model.safetensors");
  const hf::Config config(store, source, "", naming);
  if (config.is_found()) return config.text();
  fail(Fault::kInvalid, "--merge-adapter needs an adapter, but {} has no {}", quote(source.path),
       naming.config);
}

// A name in a file never leads to a request over the network.
std::string named_base(Store& store, const std::string& adapter_config) {
  const OrderedJson name = json_object_in(adapter_config)
                               .value_or(OrderedJson::object())
                               .value("base_model_name_or_path", OrderedJson());
  const std::string path = name.is_string() ? name.get<std::string>() : "";
  if (path.empty())
    fail(Fault::kInvalid, "the adapter's config names no base model. Pass its folder with --base");
  if (!is_url(path) && store.status(path).value_or(FileStatus()).is_folder) return path;
  fail(Fault::kInvalid,
       "the adapter's base model is {}, which is no folder here. Pass its folder with --base; for "
       "a model of the hub, `hf download` prints one",
       quote(path));
}

// Only the weights, which must be complete.
Checkpoint weights_of(Checkpoint checkpoint) {
  check_convertible(checkpoint, std::array{std::string("model")});
  std::vector<Entry> entries = checkpoint.catalog.entries();
  std::erase_if(entries, [](const Entry& entry) { return top_level_key(entry.name) != "model"; });
  checkpoint.catalog = Catalog(std::move(entries));
  std::erase_if(checkpoint.notes,
                [](const Note& note) { return !note.key.empty() && note.key != "model"; });
  return checkpoint;
}

// Without a dtype, a weight is rounded only once the adapter is in it.
Checkpoint as_floats(Checkpoint base, std::optional<DType> dtype) {
  base = dequantized(std::move(base), dtype && is_half(*dtype) ? *dtype : DType::kFloat32);
  for (const QuantizedWeight& weight : quantized_weights(base)) {
    if (weight.obstacle.empty()) continue;
    fail(Fault::kInvalid,
         "the base's {} is quantized, and cannot be dequantized, as {}. Pass the model of floats "
         "with --base",
         quote(weight.codes->name), weight.obstacle);
  }
  return base;
}

Checkpoint open_base(const std::shared_ptr<Store>& store, const std::string& path,
                     const Checkpoint& source, const MergeOptions& options) {
  GuideOptions guide_options;
  guide_options.config_path = options.config;
  guide_options.target_naming = GuideOptions::kHuggingFace;
  guide_options.allowed = source.allowed;
  Checkpoint base = weights_of(open_checkpoint(store, path, guide_options));
  base.own_guide.reset();
  base.guide = nullptr;
  base.sizes.clear();
  return as_floats(std::move(base), options.dtype);
}

}  // namespace

Checkpoint merge_adapter(const std::shared_ptr<Store>& store, const Checkpoint& source,
                         const MergeOptions& options) {
  const std::string adapter_config = adapter_config_of(*store, source);
  const Checkpoint adapter = weights_of(source);
  Checkpoint merged =
      open_base(store, options.base.empty() ? named_base(*store, adapter_config) : options.base,
                source, options);
  const hf::Config config(*store, merged, options.config);
  const std::vector<Entry> changes = add_ingredient(merged, adapter);
  merged.notes.insert(merged.notes.end(), adapter.notes.begin(), adapter.notes.end());

  Deriver deriver(merged.sources);
  std::vector<Entry> entries = merged.catalog.entries();
  const hf::TiedHead head(entries, changes, config, deriver);
  entries =
      hf::merge_lora(std::move(entries), changes, adapter_config, true, deriver, options.dtype);
  merged.sizes = head.settle(entries);
  merged.catalog = Catalog(std::move(entries));
  merged.identity += adapter_config;
  merged.step = source.step;
  merged.is_merged = true;
  return merged;
}

}  // namespace shardkeep
