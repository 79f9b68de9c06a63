// Merges a LoRA adapter of PEFT's into its base model.
#pragma once

#include "engine/derived.h"

namespace shardkeep::hf {

// Both lists hold tensors named "model/<key>": `base` under the names of the model without the
// adapter, and `adapter` as in PEFT's adapter_model.safetensors. Other entries of `base` are kept,
// and other entries of `adapter` are ignored. `adapter_config` is the text of adapter_config.json.
//
// `base` must have every name of a tied tensor, the input embedding's first, each with the same
// item. A tie ends where the adapter makes the two differ. A head that only the adapter has, such
// as a classifier, is added. `base_is_original` says that `base` is not the very model that was
// trained, whose weights some initializations change.
//
// A changed tensor has the dtype of the base's. If it is to be written in another, `wanted`, it is
// float32 instead, so that it is rounded only once.
//
// Fails for whatever would not be merged exactly. It reads only what it needs to keep ties.
std::vector<Entry> merge_lora(std::vector<Entry> base, const std::vector<Entry>& adapter,
                              std::string_view adapter_config, bool base_is_original,
                              Deriver& deriver, std::optional<DType> wanted = {});

// Whether `base` has every tensor that the adapter changes, under that name.
bool adapter_fits(const std::vector<Entry>& base, const std::vector<Entry>& adapter,
                  std::string_view adapter_config);

// Whether `merge_lora` has taken all of this tensor from the adapter.
bool is_from_adapter(const Entry& entry);

}  // namespace shardkeep::hf
