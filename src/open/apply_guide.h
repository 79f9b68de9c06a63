// Applies a guide, the user's or its own, to a checkpoint as it is opened.
#pragma once

#include "catalog/copy_choice.h"

namespace shardkeep {

struct GuideOptions {
  // Whose names the caller wants. `direction_for` in apply_guide.cpp has the table of cases.
  enum TargetNaming : uint8_t {
    kOtherNames,   // The renames of a given guide apply.
    kOwnNames,     // No renames apply.
    kHuggingFace,  // transformers' names; the checkpoint's own guide applies too.
    kMegatron,     // Megatron's names.
    kPaddle,       // Paddle's names.
    kTrainer,      // The names that a model-parallel rank has: the rules' left sides.
  };

  std::optional<GuideText> guide;  // Its rules come before the checkpoint's own.
  std::string config_path;         // A config.json, or its folder.
  Sizes config;                    // Takes the place of such a file.
  Sizes settings;
  bool reverse = false;
  TargetNaming target_naming = kOtherNames;
  CopyChoices copies;  // Applied first, to the stored names.
  Risks allowed;       // In addition to those that the guide allows.
};

// A built-in guide by its name, or else the file at that path.
GuideText read_guide(Store& store, const std::string& name);

void apply_guide(Store& store, Checkpoint& checkpoint, const GuideOptions& guide_options);

}  // namespace shardkeep
