// Reads what one model-parallel rank and its data-parallel peers have saved, as a nested state.
#pragma once

#include "formats/deepspeed/pipeline.h"
#include "formats/deepspeed/training.h"

namespace shardkeep::deepspeed {

class RankReader {
 public:
  // Reads the model file.
  RankReader(CheckpointBuilder& builder, const RankFileSet& files);

  Model& model() { return model_; }
  Training& training() { return training_; }

  // Opens ZeRO's files, for `read_training`.
  void read_partitions();
  // `is_alone` says that this is the only model-parallel rank, and that there is no pipeline.
  void read_training(bool is_alone);
  // Takes the place of `read_partitions` and `read_training`.
  void read_universal(const TagFiles& all, bool is_model_parallel);
  bool has_unnamed_state() const;

  // Only the first rank's state has more than the model and the optimizer.
  tree::Node state() &&;

 private:
  void note_missing_optimizer();
  void add_frozen();
  void note_frozen(const tree::Node& wrapper);
  bool is_placeholder(const std::string& name, const tree::Node& node) const;
  tree::Node weights(const std::vector<std::pair<std::string, Item>>& masters);
  tree::Node optimizer(tree::Optimizer state) const;
  void add_rest(tree::Node& root, tree::Node engine);

  CheckpointBuilder& builder_;
  const RankFileSet& files_;
  Model model_;
  std::optional<Partitions> partitions_;
  Training training_;
  bool is_alone_ = true;
  bool is_by_position_ = false;
  bool has_only_shards_ = false;  // The module is one rank's, but the masters are whole.
};

}  // namespace shardkeep::deepspeed
