// Reads what one rank has of a DTensor, or of FSDP1's ShardedTensor, from its pickle.
#pragma once

#include "formats/torch/unpickler.h"
#include "formats/torch/wrapper.h"
#include "tensor/sharding.h"

namespace shardkeep::torch {

// The type of an inner tensor of which each shard of a subclass has its own, such as one scale.
constexpr const char* kUncutType = "torch uncut";

// What one file has of a tensor.
struct LocalTensor {
  Spec spec;                  // Of the whole tensor.
  std::vector<Piece> pieces;  // None is empty.
  // Two ranks that have the same boxes and the same digest have the same values. It is 0 if the
  // file has no CRCs.
  uint64_t digest = 0;
  // How the tensor is distributed, as a text for messages. Empty for a plain tensor.
  std::string sharding;

  bool is_whole() const;
  static LocalTensor of(const View& view);
};

// Errors do not name the file.
class DistributedReader {
 public:
  using MakeNode = std::function<tree::Node(LocalTensor)>;

  DistributedReader(const Archive& archive, CheckpointBuilder& builder)
      : archive_(archive), attributes_(archive, builder) {}

  // Returns nothing unless `object` is a DTensor or a ShardedTensor. Fails if it is one whose
  // shards are not parts of its values. `make` gets the tensor, or each inner one of a subclass.
  std::optional<tree::Node> read(const pickle::Object& object, const MakeNode& make);

  // What the tensors that were read say of the job: which rank saved them, and how many ranks
  // there were at least.
  std::optional<int64_t> rank() const { return rank_; }
  int64_t least_ranks() const { return least_ranks_; }

 private:
  using Object = pickle::Object;

  struct Mesh {
    Dims shape;
    MeshRanks positions;  // They count from 0.
    int own = -1;         // The position of this file's rank; -1 if that is not in the mesh.
  };

  const Mesh& mesh_of(const Object& object);
  View local_view(const Object& object, const Spec& spec) const;
  tree::Node read_dtensor(const Object& state, LocalTensor tensor, const MakeNode& make);
  tree::Node read_subclass(const Wrapper& wrapper, const LocalTensor& outer, const OnMesh& sharding,
                           int position, const MakeNode& make);
  void read_sharded(const Object& state, LocalTensor& tensor);

  const Archive& archive_;
  Unpickler attributes_;  // Those of subclasses.
  std::unordered_map<const Object*, Mesh> meshes_;
  std::optional<int64_t> rank_;
  int64_t least_ranks_ = 1;
};

// `pieces` must tile the tensor.
Item item_of(const Spec& spec, std::vector<Piece> pieces);

}  // namespace shardkeep::torch
