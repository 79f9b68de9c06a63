// Tells a checkpoint with Megatron-Core's names, and gives those names to one with transformers'.
#pragma once

#include "open/apply_guide.h"

namespace shardkeep {

// Whether it is one of Megatron's formats, or was saved from a live Megatron model.
bool has_megatron_names(const Checkpoint& checkpoint);

// Gives one that was saved from a live Megatron model the sizes and the guide that Megatron's own
// files have.
void take_megatron_sizes(Checkpoint& checkpoint);
std::optional<std::string> megatron_record(const Checkpoint& checkpoint);
void forget_megatron_sizes(std::vector<Entry>& entries);

// Translates it for a live Megatron model with this `record`, by the built-in guide of its config's
// model_type. Returns nothing if it needs no translation, or if there is no such guide.
std::optional<Checkpoint> with_megatron_names(const std::shared_ptr<Store>& store,
                                              const Checkpoint& checkpoint,
                                              const std::string& record);

}  // namespace shardkeep
