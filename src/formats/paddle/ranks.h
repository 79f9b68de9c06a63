// Files that each rank of a fleet job writes for itself, such as "optimizer.tp00_shard02.pdopt".
#pragma once

#include "formats/paddle/record.h"
#include "formats/paddle/training.h"

namespace shardkeep::paddle {

// Under this name a guide gets the number of tensor-parallel ranks that wrote the files.
constexpr const char* kRanksSize = "tensor_parallel_ranks";

struct Place {
  int64_t stage = 0;
  int64_t ep = 0;
  int64_t tp = 0;
  int64_t shard = 0;

  friend auto operator<=>(const Place&, const Place&) = default;
};

// Parses "<stem>[.tp00_pp01_shard02_moe00]<suffix>"; nothing for any other name.
std::optional<Place> place_in(std::string_view name, std::string_view stem,
                              std::string_view suffix);

// The files of one kind.
class RankSet {
 public:
  RankSet(const std::vector<std::string>& names, std::string stem, std::string suffix);

  bool empty() const { return names_.empty(); }
  const std::map<Place, std::string>& names() const { return names_; }
  // The sizes of the smallest job that could have written these files.
  Place sizes() const;
  // The names of those that a job of `sizes` would have written beside them.
  std::vector<std::string> missing(const Place& sizes) const;

 private:
  std::string stem_;
  std::string suffix_;
  std::map<Place, std::string> names_;
};

// Returns the greater size on each axis.
Place widest(const Place& a, const Place& b);

using Shapes = std::unordered_map<std::string, Dims>;

// Adds to `whole` the masters and optimizer state of the ranks of one sharding group, in their
// order. Each parameter is one rank's, or under split_param is flat, padded and cut among several.
void unshard(CheckpointBuilder& builder, const std::vector<Training>& ranks, const Shapes& shapes,
             Training& whole);

}  // namespace shardkeep::paddle
