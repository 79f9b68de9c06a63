// The ways in which a rank can hold part of a tensor, and the regions that each amounts to.
#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "tensor/box.h"

namespace shardkeep {

// The rank holds all of the tensor.
struct Whole {
  friend bool operator==(const Whole&, const Whole&) = default;
};

// What one axis of a device mesh does to a tensor, as in DTensor. Chunks are `torch.chunk`'s.
struct Placement {
  static constexpr int kReplicate = -1;
  int dim = kReplicate;
  int64_t split_factor = 1;  // Above 1 for PyTorch's _StridedShard.

  friend bool operator==(const Placement&, const Placement&) = default;
};

// An immutable, shared list of ranks. Thousands of layouts may have the same list, with every rank
// of the job in it.
class MeshRanks {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): it stands for the vector.
  MeshRanks(std::vector<int> ranks = {});
  MeshRanks(std::initializer_list<int> ranks) : MeshRanks(std::vector(ranks)) {}

  size_t size() const { return ranks_->size(); }
  const int* begin() const { return ranks_->data(); }
  const int* end() const { return begin() + size(); }
  const int& operator[](size_t position) const { return (*ranks_)[position]; }
  friend bool operator==(const MeshRanks& a, const MeshRanks& b) {
    return a.ranks_ == b.ranks_ || *a.ranks_ == *b.ranks_;
  }

 private:
  std::shared_ptr<const std::vector<int>> ranks_;
};

// A DTensor's sharding. It is equal on every rank of the mesh, so their descriptions are equal too.
struct OnMesh {
  Dims mesh_shape;
  MeshRanks ranks;  // In row-major order of the mesh; -1 for a rank outside the group.
  std::vector<Placement> placements;

  friend bool operator==(const OnMesh&, const OnMesh&) = default;
};

// The rank's shard is `boxes`, joined along `join_dim`. With `flat_start`, the rank has only a
// 1-d range of that shard, from that element on; what runs past the shard's end is padding.
struct ByHand {
  std::vector<Box> boxes;
  int64_t join_dim = 0;
  std::optional<int64_t> flat_start;

  friend bool operator==(const ByHand&, const ByHand&) = default;
};

using Sharding = std::variant<Whole, OnMesh, ByHand>;

// A region of a tensor in a rank's memory. The first element of `region.box` is, or for a flat
// range would be, `offset` bytes from the local tensor's first. Strides are in bytes.
struct LocalRegion {
  Region region;
  int64_t offset = 0;
  Dims strides;

  friend bool operator==(const LocalRegion&, const LocalRegion&) = default;
};

// Returns the boxes of the rank at `position` in `mesh.ranks`. None is empty.
std::vector<Box> mesh_boxes(const OnMesh& mesh, const Dims& shape, size_t position);

// `count` equal boxes side by side along `dim`. Box i is at mesh position `position + i * step`.
struct BoxRow {
  Box first;
  size_t position = 0;
  size_t count = 1;
  size_t dim = 0;
  size_t step = 0;
};

// Returns the boxes of all positions that come first on every replicating axis. An axis of any
// length usually takes two rows.
std::vector<BoxRow> mesh_box_rows(const OnMesh& mesh, const Dims& shape);

// The offsets from such a position to each position with the same boxes, itself included.
std::vector<size_t> copy_offsets(const OnMesh& mesh);

// Returns what `rank` holds of a tensor of `shape`, given its local tensor. No region is empty.
// Fails if the local tensor is not what the sharding says.
std::vector<LocalRegion> local_regions_of(const Sharding& sharding, const Dims& shape, int rank,
                                          const Dims& local_shape, const Dims& local_strides);

}  // namespace shardkeep
