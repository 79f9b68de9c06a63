// The index of a native checkpoint: which rank stores which part of each entry.
// For regular sharding it grows with tensors plus ranks, not with their product.
#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tensor/box.h"
#include "tensor/spec.h"

namespace shardkeep {

// A region, and the rank that stores it.
struct Part {
  Region region;
  int rank = 0;
};

// `count` equal parts side by side, stored by evenly spaced ranks.
struct PartRun {
  static constexpr int kFlat = -1;  // Each part is the next flat range of one box.
  static constexpr int kSame = -2;  // Each part is the same region: a rank's own copy.

  Part first;
  int count = 1;
  int axis = kSame;  // The dimension along which the box moves, or one of the above.
  int rank_step = 0;

  Region region(int i) const;
  int rank(int i) const { return first.rank + (i * rank_step); }
  // The first part that `rank` stores, if any.
  std::optional<int> part_of(int rank) const;
  // Returns a range of parts that includes all that meet `wanted`.
  std::pair<int, int> touching(const Box& wanted) const;
};

// Packs the parts into as few runs as it can.
std::vector<PartRun> compress(std::vector<Part> parts);

// Data files from this number on have only frozen tensors, so later steps may share them.
constexpr int kFirstFrozenFile = 1000;

// Entries with the same spec, cut in the same way among the same ranks.
struct Family {
  Spec spec;
  int file = 0;                   // The number of the data file, on each rank.
  std::vector<uint32_t> members;  // Positions in `Index::names`.
  std::vector<PartRun> runs;
  bool is_cut = false;  // Several holders each write a part of one replicated region. Not stored.
};

struct Tie {
  uint32_t alias;
  uint32_t owner;
};

// A shared name is in one family. Any other is in one for each spec that ranks gave it.
struct Index {
  int world_size = 1;
  std::vector<std::string> names;  // In the order of the state.
  std::vector<Family> families;    // In the order of the data files.
  std::vector<Tie> ties;
};

// Whether the parts of `runs` tile a tensor of `shape`. A run usually costs as much as one part.
bool tiles(const Dims& shape, std::span<const PartRun> runs);

// Fails unless the parts tile the tensor, naming an element and the ranks that hold it.
void check_tiling(std::string_view name, const Dims& shape, std::span<const PartRun> runs);

}  // namespace shardkeep
