// Makes one state of the states that the ranks of a job have each saved with torch.save.
#pragma once

#include <map>

#include "formats/torch/distributed.h"
#include "formats/tree/node.h"

namespace shardkeep::torch {

// What one rank's file holds.
struct RankState {
  // Errors do not name the file.
  RankState(const Archive& archive, CheckpointBuilder& builder);

  std::string path;
  tree::Node root;  // A tensor's item has only a key, which is its place in `tensors`.
  std::vector<LocalTensor> tensors;
  std::optional<int64_t> rank;  // For these two, see DistributedReader.
  int64_t least_ranks = 1;
};

// A box of a tensor as one rank has it.
struct HeldPiece {
  int rank = 0;
  Piece piece;
  uint64_t digest = 0;
};

// The tensors of which several ranks have copies that their CRCs do not show to be equal.
class DifferingCopies {
 public:
  // `held` is in the order of the boxes, and then of the ranks.
  void add(const Item& item, std::vector<HeldPiece> held);
  // Gives their entries the copies, so that each is compared, or chosen, before it is read.
  void apply_to(Checkpoint& checkpoint) const;

 private:
  std::unordered_map<const Content*, std::pair<Item, std::vector<HeldPiece>>> tensors_;
};

class Gatherer {
 public:
  // Reads the file of rank 0. `parts` has one file for each rank.
  Gatherer(CheckpointBuilder& builder, std::vector<SourceFile> parts);

  const RankState& first() const { return first_; }
  // Reads the other files. Fails only if one cannot be read.
  void read_others();
  // Returns the state with whole tensors. Fails, naming a file, if the files do not go together.
  tree::Node finish(DifferingCopies& copies) &&;

 private:
  void add(int rank, const RankState& state);
  std::string merge(int rank, const RankState& state, const tree::Node& node, tree::Node& own,
                    const std::string& name);
  void fill(tree::Node& node, const std::string& name, DifferingCopies& copies);
  Item join(size_t number, const std::string& name, DifferingCopies& copies);

  CheckpointBuilder& builder_;
  std::vector<SourceFile> parts_;
  RankState first_;
  std::vector<std::vector<HeldPiece>> held_;  // For each tensor of `first_`.
  std::map<int, std::string> misfits_;        // Why a rank's file does not go with the others.
  // By dtype, shape, the file and offset of the first piece, and a hash of the places of all.
  std::map<std::tuple<DType, Dims, uint32_t, int64_t, uint64_t>, Item> joined_;
};

}  // namespace shardkeep::torch
