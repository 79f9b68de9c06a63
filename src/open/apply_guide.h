// Applies a guide, the user's or its own, to a checkpoint as it is opened.
#pragma once

#include "catalog/copy_choice.h"

namespace shardkeep {

struct GuideOptions {
  // Which names are wanted.
  enum TargetNaming : uint8_t {
    kOtherNames,   // The renames of a guide that is given apply.
    kOwnNames,     // None do.
    kHuggingFace,  // Those of the checkpoint's own guide do too, but never towards the left.
    kMegatron,     // Never away from Megatron.
    kPaddle,       // Never away from Paddle.
    kTrainer,      // Those on the left sides, which a model-parallel rank has.
  };

  std::optional<GuideText> guide;  // Its rules come before the checkpoint's own.
  std::string config_path;         // A config.json, or its folder.
  Sizes config;                    // In place of such a file.
  Sizes settings;
  bool reverse = false;
  TargetNaming target_naming = kOtherNames;
  CopyChoices copies;  // Applied first, to the stored names.
  Risks allowed;       // Beside those that the guide allows.
};

// A built-in guide by its name, or else the file at that path.
GuideText read_guide(Store& store, const std::string& name);

void apply_guide(Store& store, Checkpoint& checkpoint, const GuideOptions& guide_options);

}  // namespace shardkeep
