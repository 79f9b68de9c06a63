// Reads the optimizer in a rank's file, which has no names for its master weights and state.
#pragma once

#include "catalog/builder.h"
#include "formats/tree/optimizer.h"

namespace shardkeep::megatron {

// Gives a parameter its group's step, unless it has one: some fused optimizers count by group.
void add_step(tree::Node& opt_states, const tree::Node& settings);

struct Stage {
  tree::Node weights;
  tree::Optimizer optimizer;
};

// What the folder of one model-parallel rank has.
struct RankState {
  int tp = 0;
  int pp = 0;
  int ep = 0;
  std::vector<Stage> stages;
  std::optional<std::vector<Stage>> trained;  // The same, with masters and optimizer state.
};

// `stages` are the rank's virtual stages. Returns them with their masters and optimizer state. If
// it cannot, returns nothing, and says in `why` what kind of optimizer it met.
std::optional<std::vector<Stage>> with_optimizer(CheckpointBuilder& builder,
                                                 std::vector<Stage> stages,
                                                 const tree::Node& optimizer, std::string& why);

}  // namespace shardkeep::megatron
