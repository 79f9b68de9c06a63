// The layer files of a pipeline, which stand in for the modules of its stages.
#pragma once

#include "formats/deepspeed/partitions.h"

namespace shardkeep::deepspeed {

constexpr std::string_view kTiedPrefix = "tied_modules.";

// For BF16_Optimizer at stage 0, whose model file may not list them. Their shapes are flat.
std::vector<std::vector<Shaped>> groups_in_fragments(const Partitions& partitions);

// Those of one tensor-parallel rank.
class Layers {
 public:
  Layers(CheckpointBuilder& builder, const LayerFiles& files, int64_t tp_rank);

  // Gives a stage the layers that its parameters name, and those their shapes. Call it for all
  // stages before anything else.
  void give_own(Model& model);
  // Nothing records the file of a tied module, so it is told by its values. `training` gets the
  // shapes, if it lacks them.
  void give_tied(Model& model, Training& training);
  // Those with nothing that is trained.
  void give_rest(Model& model);

 private:
  struct Layer {
    tree::Node weights;
    bool is_given = false;
  };
  void give(Layer& layer, const std::string& prefix, Model& model) const;
  bool could_be(const Layer& layer, const std::vector<Shaped>& parameters, size_t prefix,
                const Training& training) const;

  CheckpointBuilder& builder_;
  std::string folder_;
  std::map<int64_t, Layer> layers_;
  std::map<std::string, Layer*> tied_;  // By prefix.
};

}  // namespace shardkeep::deepspeed
