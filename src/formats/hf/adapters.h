// Takes a PEFT model's state_dict apart into its adapters, as their files have them, and its base.
#pragma once

#include "formats/hf/record.h"

namespace shardkeep::hf {

struct Adapter {
  std::string name;
  std::string config;  // Empty if it is not known.
  std::vector<Entry> weights;
  bool is_active = true;
  int64_t absent = 0;  // How many of its tensors have been left out.
};

struct AdaptedModel {
  std::vector<Adapter> adapters;  // None if the weights have no adapter in them.
  std::vector<Entry> base;        // Empty if the weights are only an adapter's.
};

// Whether any is a weight of the base in a layer that PEFT has wrapped.
bool has_base_layers(const std::vector<Entry>& weights);

// Fails if the adapter's file would have weights of the base with the adapter in them.
void refuse_second_merge(const Adapter& adapter, const std::optional<Record>& record);

// Adds the tensors with a row for each of `tokens` among `weights`, a state_dict with LoRA's names.
void add_embeddings(Adapter& adapter, const std::vector<Entry>& weights, int64_t tokens);

// Those of `weights`, a state_dict with LoRA's names, that the adapter's file does not account for.
std::vector<Entry> weights_outside(const Adapter& adapter, const std::vector<Entry>& weights);

// Whether --config leads to an adapter's config.
bool is_adapter_config(Store& store, const std::string& path);

// Goes by `record`, or else by LoRA's names. `config` is the adapter's, if the user has given one.
AdaptedModel split_adapters(const std::vector<Entry>& weights, const std::optional<Record>& record,
                            const std::string& config, Deriver& deriver);

}  // namespace shardkeep::hf
