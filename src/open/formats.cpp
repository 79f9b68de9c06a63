#include "open/formats.h"

#include <array>
#include <new>

#include "export/native_output.h"
#include "formats/common/search.h"
#include "formats/dcp/folder.h"
#include "formats/deepspeed/folder.h"
#include "formats/hf/folder.h"
#include "formats/megatron/folder.h"
#include "formats/paddle/folder.h"
#include "formats/safetensors/file.h"
#include "formats/torch/file.h"
#include "formats/torch/ranks.h"
#include "native/reader.h"
#include "native/run.h"
#include "open/torchtitan_guide.h"

namespace shardkeep {
namespace {

[[noreturn]] void fail_unknown(Store& store, const std::string& path, const FileStatus& status) {
  if (status.is_folder ? store.list(path).empty() : status.size == 0) {
    fail(Fault::kInvalid, "{} is empty, and so holds no checkpoint", quote(path));
  }
  if (!status.is_folder) refuse_stand_in(*store.open(path), path);
  const std::vector<std::string> names = store.list(path);
  if (std::ranges::count(names, "config.json") > 0) {
    fail(Fault::kInvalid,
         "{} has a config.json, but no weights: their download or copy did not finish",
         quote(path));
  }
  for (const std::string& name : names) {
    if (!name.starts_with("iter_") && name != "release") continue;
    if (!store.status(join_path(path, name + "/" + megatron::rank_folder({})))) continue;
    fail(Fault::kInvalid, "{} lacks Megatron's {}; give the folder of an iteration, such as {}",
         quote(path), megatron::kLatestName, quote(name));
  }
  std::string known;
  for (const Format& format : formats())
    known += (known.empty() ? "" : ", ") + std::string(format.name);
  fail(Fault::kInvalid, "{} is no checkpoint in a format that this version reads ({})", quote(path),
       known);
}

constexpr const char* kTrainersRun = "shardkeep";

std::optional<Lead> trainers_run(Store& store, const std::string& folder) {
  const std::string run = join_path(folder, kTrainersRun);
  const bool has_steps =
      store.status(run).value_or(FileStatus{}).is_folder && !native::list_steps(store, run).empty();
  return has_steps ? std::optional(Lead{run, ""}) : std::nullopt;
}

Checkpoint open_within(const std::shared_ptr<Store>& store, const std::string& path,
                       int leads_left) {
  const auto status = store->status(path);
  if (!status) fail(Fault::kNotFound, "{} does not exist", quote(path));
  if (!status->is_folder && is_latest_name(file_name_of(path)) && status->size < kKiB &&
      leads_left > 0) {
    const auto named = path_within(parent_of(path), trimmed(read_small_file(*store, path)), path);
    return open_within(store, named, leads_left - 1);
  }
  for (const Format& format : formats()) {
    if (auto checkpoint = format.open(store, path, *status)) return std::move(*checkpoint);
  }
  const bool may_search = status->is_folder && leads_left > 0;
  auto lead = may_search ? search_folder(*store, path) : std::nullopt;
  if (may_search && !lead) lead = trainers_run(*store, path);
  if (!lead) fail_unknown(*store, path, *status);
  Checkpoint checkpoint = open_within(store, lead->path, leads_left - 1);
  if (!lead->note.empty()) checkpoint.notes.insert(checkpoint.notes.begin(), {"", lead->note});
  return checkpoint;
}

// A trainer's output folder may also have older checkpoints in the trainer's own format.
Checkpoint open_or_newer_run(const std::shared_ptr<Store>& store, const std::string& path) {
  constexpr int kMostLeads = 3;
  Checkpoint own = open_within(store, path, kMostLeads);
  const bool was_chosen = parent_of(own.path) == parent_of(join_path(path, kTrainersRun));
  const auto run = was_chosen && own.step && own.format != "shardkeep" ? trainers_run(*store, path)
                                                                       : std::nullopt;
  if (!run) return own;
  Checkpoint newest = open_within(store, run->path, 0);
  if (newest.step <= own.step) return own;
  newest.notes.push_back(
      {"", fmt::format("in {}, this is the run '{}', and not the older {}", quote(path),
                       kTrainersRun, quote(file_name_of(own.path)))});
  return newest;
}

Checkpoint guided(const std::shared_ptr<Store>& store, Checkpoint checkpoint,
                  const std::string& path, const GuideOptions& options) {
  checkpoint.given_path = path;
  apply_guide(*store, checkpoint, with_torchtitan_guide(*store, checkpoint, options));
  if (checkpoint.open_in_order) {
    checkpoint.open_in_order = [=, open = checkpoint.open_in_order](const auto& trained) {
      return guided(store, open(trained), path, options);
    };
  }
  return checkpoint;
}

}  // namespace

// Each format is one entry. They are tried in this order: a Trainer's folder may have DeepSpeed's
// inside, which has more, and verl names its newest step in a file that Megatron has too.
std::span<const Format> formats() {
  static constexpr auto kFormats = std::to_array<Format>({
      {.name = "shardkeep",
       .open = native::open,
       .write = native::write,
       .keeps_copies = true,
       .keeps_padding = true},
      {.name = "deepspeed", .open = deepspeed::open},
      {.name = "deepspeed-universal",
       .open = deepspeed::open,
       .write = deepspeed::write,
       .nests = true},
      {.name = "torch-ranks", .open = torch::open_ranks},
      {.name = "megatron",
       .open = megatron::open,
       .write = megatron::write,
       .plan = megatron::plan,
       .contents = Format::kWeights,
       .target_naming = GuideOptions::kMegatron,
       .has_ranks = true,
       .nests = true,
       .keeps_padding = true},
      {.name = "megatron-dist",
       .open = megatron::open,
       .write = megatron::write_distributed,
       .contents = Format::kMixedPrecision,
       .target_naming = GuideOptions::kMegatron,
       .nests = true,
       .keeps_padding = true},
      {.name = "paddle-dist",
       .open = paddle::open_distributed,
       .write = paddle::write_distributed,
       .contents = Format::kMixedPrecision,
       .target_naming = GuideOptions::kPaddle,
       .has_shards = true},
      {.name = "paddle-unified",
       .open = paddle::open_unified,
       .write = paddle::write_unified,
       .contents = Format::kMixedPrecision,
       .target_naming = GuideOptions::kPaddle,
       .has_shards = true},
      {.name = "paddle", .open = paddle::open_pickles, .target_naming = GuideOptions::kPaddle},
      {.name = "dcp", .open = megatron::open_dcp, .write = dcp::write},
      {.name = "hf",
       .open = hf::open,
       .write = hf::write,
       .plan = hf::plan,
       .contents = Format::kWeights,
       .target_naming = GuideOptions::kHuggingFace,
       .has_shards = true},
      {.name = "safetensors",
       .open = safetensors::open,
       .write = safetensors::write,
       .suffixes = {".safetensors"}},
      {.name = "torch", .open = torch::open, .write = torch::write, .suffixes = {".pt", ".pth"}},
  });
  return kFormats;
}

const Format& format_named(std::string_view name) {
  const auto found = std::ranges::find(formats(), name, &Format::name);
  if (found == formats().end()) fail(Fault::kInvalid, "{} is no known format", quote(name));
  return *found;
}

Checkpoint open_checkpoint(const std::shared_ptr<Store>& store, const std::string& path,
                           const GuideOptions& guide_options) {
  try {
    return guided(store, open_or_newer_run(store, path), path, guide_options);
  } catch (const std::bad_alloc&) {
    fail(Fault::kIo, "there is not enough memory to list what {} holds", quote(path));
  }
}

}  // namespace shardkeep
