// The layer files of a pipeline, which stand in for the modules of its stages.
#pragma once

#include "formats/deepspeed/partitions.h"

namespace shardkeep::deepspeed {

constexpr std::string_view kTiedPrefix = "tied_modules.";

// Finds BF16_Optimizer's groups, with flat shapes: at stage 0 the model file may not list them.
std::vector<std::vector<Shaped>> groups_in_fragments(const Partitions& partitions);

// The layers of one tensor-parallel rank.
class Layers {
 public:
  Layers(CheckpointBuilder& builder, const LayerFiles& files, int64_t tp_rank);

  // Gives a stage the layers that its parameters name, and gives those parameters their shapes.
  // Call it for all stages before anything else.
  void give_own(Model& model);
  // Gives a stage its tied modules. Nothing records their files, so their values identify them.
  // `training` gets the shapes, if it lacks them.
  void give_tied(Model& model, Training& training);
  // Gives a stage the layers that have no trained parameter.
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
