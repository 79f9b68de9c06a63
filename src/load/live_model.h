// Opens a checkpoint anew with what only the live model knows: its naming, and its parameters'
// order.
#pragma once

#include "comm/collectives.h"
#include "open/apply_guide.h"

namespace shardkeep {

// A model that has Megatron-Core's names.
struct LiveModel {
  std::string record;                // Its file `megatron`.
  std::vector<std::string> trained;  // This rank's parameters, in the order of their registration.
};

class ModelAdapter {
 public:
  // Without a store, it never changes the checkpoint.
  ModelAdapter(const Checkpoint& opened, std::shared_ptr<Store> store)
      : opened_(opened), store_(std::move(store)) {}

  // Returns whether the checkpoint has to change for this model.
  bool consider(const std::optional<LiveModel>& model);
  bool has_change() const { return has_change_; }
  // Collective, once any rank has a change.
  Checkpoint adapted(Group& group, const Selection& selection, const Phase& phase);

 private:
  const Checkpoint& opened_;
  std::shared_ptr<Store> store_;
  bool has_change_ = false;
  std::optional<Checkpoint> translated_;
  std::vector<std::string> trained_;
};

}  // namespace shardkeep
