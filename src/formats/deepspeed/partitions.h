// The optimizer files of ZeRO: each rank's partition of each flat group.
#pragma once

#include "formats/deepspeed/model.h"

namespace shardkeep::deepspeed {

class Partitions {
 public:
  // Fails unless each of the `ranks` has one file, and they agree on the stage and their number.
  Partitions(CheckpointBuilder& builder, const RankFileSet& files, int64_t ranks);

  size_t size() const { return archives_.size(); }
  const torch::Archive& archive(size_t rank) const { return *archives_[rank]; }
  // The state of ZeRO's wrapper.
  const pickle::Object& state(size_t rank) const {
    return archive(rank).root().at("optimizer_state_dict");
  }
  bool is_stage3() const { return is_stage3_; }
  size_t group_count() const { return masters(0).elements().size(); }
  // The number of partitions that the optimizer says a group has.
  int64_t count(size_t group) const;
  // None in an elastic checkpoint.
  const pickle::Object& param_groups() const { return inner(0)["param_groups"]; }

  torch::View master(size_t rank, size_t group) const;
  // The inner optimizer's state for a flat group. None before its first step.
  const pickle::Object& opt_states(size_t rank, size_t group) const;

  // "the optimizer file of rank 3 ('...')".
  std::string describe(size_t rank) const;

 private:
  const pickle::Object& masters(size_t rank) const;
  const pickle::Object& inner(size_t rank) const;

  std::vector<std::unique_ptr<torch::Archive>> archives_;
  bool is_stage3_ = false;
};

}  // namespace shardkeep::deepspeed
