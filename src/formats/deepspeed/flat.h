// The two ways in which ZeRO cuts a flat group of parameters into one partition for each rank.
#pragma once

#include "formats/deepspeed/model.h"

namespace shardkeep::deepspeed {

class FlatLayout {
 public:
  // Stages 1 and 2: the parameters lie end to end, each followed by its `gaps` if there are any,
  // and the whole is padded and cut evenly.
  static FlatLayout joined(std::vector<Shaped> parameters, int64_t ranks, const Dims& gaps);
  // Stage 3: each parameter is padded and cut evenly, and a rank's slices lie end to end.
  static FlatLayout sliced(std::vector<Shaped> parameters, int64_t ranks);

  const std::vector<Shaped>& parameters() const { return parameters_; }
  // Where a parameter starts: in the whole if joined, and in each partition if sliced.
  int64_t start(size_t parameter) const { return starts_[parameter]; }
  // The size of a partition that has all of its padding.
  int64_t partition_size() const { return partition_size_; }

  // The first of `partitions` whose size or dtype does not suit.
  std::optional<size_t> find_misfit(const std::vector<torch::View>& partitions) const;
  // Returns an item for each parameter. `find_misfit` must have accepted the partitions.
  std::vector<Item> items(std::vector<torch::View> partitions) const;
  // The same for Muon's momentum at stages 1 and 2, where each rank has all of each parameter that
  // its partition touches, end to end. Returns none if the sizes do not suit that.
  std::vector<Item> unsplit_items(const std::vector<torch::View>& buffers) const;

 private:
  std::vector<Shaped> parameters_;
  std::vector<int64_t> starts_;
  int64_t total_ = 0;
  int64_t partition_size_ = 0;
  bool is_sliced_ = false;
};

}  // namespace shardkeep::deepspeed
