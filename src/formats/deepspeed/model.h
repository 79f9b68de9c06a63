// What the model files say: the module in its training dtype, and how the optimizer groups it.
#pragma once

#include "formats/deepspeed/files.h"
#include "formats/tree/optimizer.h"

namespace shardkeep::deepspeed {

struct Shaped {
  std::string name;  // Without the attributes of wrappers, which `module` may have or lack.
  Dims shape;
  std::string spelling;  // With those attributes.
};

// Returns a name without the attributes of wrappers.
std::string plain_name(const pickle::Object& name);

// From {name: shape}.
std::vector<Shaped> shapes_in(const pickle::Object& dict);

class Model {
 public:
  enum Experts : uint8_t { kWithExperts, kWithoutExperts };

  // Reads the first model file, and by default those of the experts.
  Model(CheckpointBuilder& builder, const RankFileSet& files, Experts experts = kWithExperts);

  const torch::Archive& archive() const { return archive_; }
  const pickle::Object& root() const { return archive_.root(); }
  // The item under a key of `module`; null if there is none, or it is no tensor.
  const Item* tensor(const std::string& name) const;
  // Its place in `module`; past the end if it is not there.
  size_t position(const std::string& name) const;

  // Adds to `module` what the files of layers and experts have.
  void add(std::string name, tree::Node node);

  // Also true if the config is unknown: of one given as a file, DeepSpeed may keep only the path.
  bool may_be_round_robin() const;
  // Whether `module` has this master, rounded.
  bool agrees(CheckpointBuilder& builder, const std::string& name, const Item& master) const;

  tree::Node module;
  tree::Node rest;  // All else in the file.
  // The parameters of each flat group, in their order there. Empty if the file does not say.
  std::vector<std::vector<Shaped>> groups;
  // The first name of a tied parameter, by each other name.
  std::unordered_map<std::string, std::string> owners;
  std::set<std::string> buffers;
  int64_t ranks = 1;  // The number of data-parallel ranks.

 private:
  void read(CheckpointBuilder& builder);
  void add_experts(CheckpointBuilder& builder, const RankFileSet& files);

  torch::Archive archive_;
  std::unordered_map<std::string, size_t> positions_;
};

// What the optimizer's files add.
struct Training {
  std::vector<std::pair<std::string, Item>> masters;
  tree::Optimizer optimizer;
  tree::Node wrapper;  // The state of DeepSpeed's own wrapper around it, such as the loss scale.
};

// The scalars among the members of a wrapper's state.
tree::Node wrapper_state(CheckpointBuilder& builder, const torch::Archive& archive,
                         const pickle::Object& state);

// The optimizer's groups, with no parameters yet.
std::vector<tree::Optimizer::Group> groups_in(CheckpointBuilder& builder,
                                              const torch::Archive& archive,
                                              const pickle::Object& param_groups);

// Which of `param_groups` has each flat group.
std::map<int64_t, size_t> group_numbers(const pickle::Object& param_groups);

}  // namespace shardkeep::deepspeed
