// Reads and writes Megatron's folders: one file for each model-parallel rank, or torch_dist.
#pragma once

#include "catalog/builder.h"
#include "export/atomic_output.h"
#include "formats/tree/node.h"
#include "guide/numbering.h"

namespace shardkeep::megatron {

constexpr const char* kLatestName = "latest_checkpointed_iteration.txt";
constexpr const char* kRankFileName = "model_optim_rng.pt";
// In each rank's file, Shardkeep's own notes: the guide, and the sizes that went into it.
constexpr const char* kNotesKey = "shardkeep";

// "iter_0001000", or "release" for no step.
std::string iteration_folder(std::optional<int64_t> step);

// `path` is the folder of an iteration, a folder or file in it, or the folder above.
std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status);

// "mp_rank_01_002".
std::string rank_folder(const Coordinates& place);
// Returns nothing if it is no such name.
std::optional<std::vector<int64_t>> rank_folder_numbers(const std::string& name);
Checkpoint open_ranks(const std::shared_ptr<Store>& store, const std::string& folder);
Checkpoint open_distributed(const std::shared_ptr<Store>& store, const std::string& folder);
// Opens any DCP folder, and reads Megatron-FSDP's as Megatron's.
std::optional<Checkpoint> open_dcp(const std::shared_ptr<Store>& store, const std::string& path,
                                   const FileStatus& status);

// What the arguments in a saved state say of the model.
Sizes sizes_of(const tree::Node& state);

// Gives a checkpoint of whole tensors Megatron's guide, and those sizes.
void take_whole_model(Checkpoint& checkpoint, const tree::Node& state);

// Megatron takes no iteration 0.
std::optional<int64_t> step_of(const Checkpoint& source);
// Adds the file that names the iteration, and the config and tokenizer for a conversion back.
void publish(const Conversion& conversion, FolderOutput& output);

std::vector<Entry> plan(const Conversion& conversion);
void write(const Conversion& conversion);
void write_distributed(const Conversion& conversion);

}  // namespace shardkeep::megatron
