// Who holds what of one tensor, kept as runs so that a mesh costs the same at any size.
#pragma once

#include "plan/index.h"
#include "tensor/sharding.h"

namespace shardkeep {

// A region, and the ranks, ascending, that hold it. It may be the first of a run of regions, in
// which each further one has holders that are `rank_step` higher. Only a run that has one holder
// goes along a flat range.
struct HeldRegion {
  Region region;
  std::vector<int> holders;
  int count = 1;
  int axis = PartRun::kSame;
  int rank_step = 0;

  PartRun run(Part first) const { return {std::move(first), count, axis, rank_step}; }
};

// Appends the regions that `ranks`, which are ascending, hold on the mesh.
void append_held(const OnMesh& mesh, const Dims& shape, const std::vector<int>& ranks,
                 std::vector<HeldRegion>& held);

// Returns each distinct region of the runs' parts, in order, with its holders. Each has `count` 1.
std::vector<HeldRegion> holders_of(std::span<const PartRun> runs);

// Fails unless the regions tile the tensor, and no rank has one twice.
void check_tiling(std::string_view name, const Dims& shape, const std::vector<HeldRegion>& held);

// Returns each region once, with all of its holders. Fails unless they tile the tensor.
std::vector<HeldRegion> tiling_of(std::string_view name, const Dims& shape,
                                  std::vector<HeldRegion> held);

}  // namespace shardkeep
