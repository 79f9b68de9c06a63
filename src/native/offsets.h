// Where each part lies in its file. This follows from the index, so a load reads no file's header.
#pragma once

#include <map>

#include "plan/index.h"

namespace shardkeep::native {

// The part of a family's member number m starts `first + m * stride` bytes after the header.
struct PartOffset {
  int64_t first;
  int64_t stride;
  friend bool operator==(const PartOffset&, const PartOffset&) = default;
};

// A file holds its families in the index's order; of each, the members in order; of each member,
// the rank's parts in the order of the runs.
class Offsets {
 public:
  explicit Offsets(const Index& index);

  // Returns the offset of part `i` of a run of a family of tensors.
  PartOffset of(size_t family, size_t run, int i) const;
  // For each file number, the bytes of data that each rank has in its file of that number.
  const std::map<int, std::vector<int64_t>>& data_sizes() const { return data_sizes_; }

 private:
  // Consecutive parts that lie at the same place in their ranks' files, as most do.
  struct PartGroup {
    int first_part;
    PartOffset at;
  };
  static std::vector<PartGroup> place_alone(const Family& family, const PartRun& run,
                                            std::vector<int64_t>& ends);

  std::vector<std::vector<std::vector<PartGroup>>> groups_;  // By family and run.
  std::map<int, std::vector<int64_t>> data_sizes_;
};

}  // namespace shardkeep::native
