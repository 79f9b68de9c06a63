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
#include "native/reader.h"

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
  std::string known;
  for (const Format& format : formats())
    known += (known.empty() ? "" : ", ") + std::string(format.name);
  fail(Fault::kInvalid, "{} is no checkpoint in a format that this version reads ({})", quote(path),
       known);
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
  const auto lead =
      status->is_folder && leads_left > 0 ? search_folder(*store, path) : std::nullopt;
  if (!lead) fail_unknown(*store, path, *status);
  Checkpoint checkpoint = open_within(store, lead->path, leads_left - 1);
  if (!lead->note.empty()) checkpoint.notes.insert(checkpoint.notes.begin(), {"", lead->note});
  return checkpoint;
}

}  // namespace

// They are tried in this order: a Trainer's folder may have DeepSpeed's inside, which has more.
std::span<const Format> formats() {
  static constexpr std::array<Format, 11> kFormats = {{
      {"shardkeep", native::open, native::convert},
      {"deepspeed", deepspeed::open, nullptr},
      {.name = "deepspeed-universal",
       .open = deepspeed::open,
       .write = deepspeed::convert,
       .nests = true},
      {.name = "megatron",
       .open = megatron::open,
       .write = megatron::convert,
       .contents = Format::kWeights,
       .target_naming = GuideOptions::kMegatron,
       .nests = true,
       .plan = megatron::plan},
      {"paddle-dist", paddle::open_distributed, paddle::write_distributed, Format::kMixedPrecision,
       GuideOptions::kPaddle, true},
      {"paddle-unified", paddle::open_unified, paddle::write_unified, Format::kMixedPrecision,
       GuideOptions::kPaddle, true},
      {"paddle", paddle::open_pickles, nullptr},
      {"dcp", dcp::open, dcp::convert},
      {"hf", hf::open, hf::convert, Format::kWeights, GuideOptions::kHuggingFace, true},
      {"safetensors", safetensors::open, safetensors::convert},
      {"torch", torch::open, torch::convert},
  }};
  return kFormats;
}

Checkpoint open_checkpoint(const std::shared_ptr<Store>& store, const std::string& path,
                           const GuideOptions& guide_options) {
  constexpr int kMostLeads = 3;
  try {
    Checkpoint checkpoint = open_within(store, path, kMostLeads);
    checkpoint.given_path = path;
    apply_guide(*store, checkpoint, guide_options);
    return checkpoint;
  } catch (const std::bad_alloc&) {
    fail(Fault::kIo, "there is not enough memory to list what {} holds", quote(path));
  }
}

}  // namespace shardkeep
