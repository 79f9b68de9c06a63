// Collects the nested state of each model-parallel rank, for a guide to join.
#pragma once

#include "catalog/builder.h"
#include "formats/tree/node.h"

namespace shardkeep::tree {

class ShardCollector {
 public:
  ShardCollector(CheckpointBuilder& builder, int tp) : builder_(builder) { shards_.tp = tp; }

  // Ranks may be added in any order. For `sameness`, see Shards::Rank.
  void add(int tp, int stage, int ep, Node root, std::string sameness = "");
  void add_whole(std::string name, Item item) {
    shards_.whole.push_back({std::move(name), std::move(item)});
  }
  Checkpoint finish() &&;

 private:
  void merge_groups();

  CheckpointBuilder& builder_;
  Shards shards_;
};

}  // namespace shardkeep::tree
