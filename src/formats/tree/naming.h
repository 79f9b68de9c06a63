// Gives what is in a nested state the names that a save of the live objects would give.
#pragma once

#include <map>
#include <set>

#include "catalog/builder.h"
#include "formats/tree/node.h"

namespace shardkeep::tree {

// What Shardkeep writes beside a nested state, so that it reopens under the names that it had.
struct Provenance {
  std::optional<int64_t> step;
  std::set<std::string> whole_dicts;  // The names of dicts that were one value.
  std::set<std::string> optimizers;   // A dict may only look like one.
  std::map<std::string, DType> training_dtypes;

  std::string encode() const;
  static Provenance decode(std::string_view text);
};

// Removes the attributes that torch.compile, FSDP1 and activation checkpointing add to a name.
std::string unwrapped(std::string key);

// A module's state, with the keys of nested dicts joined by ".".
Node flattened(Node weights);

// Adds a state that Shardkeep wrote, with its keys as they are.
void add_state(CheckpointBuilder& builder, Node root, const Provenance& provenance);

// Finds the model, the optimizer, the scheduler and the step under their usual spellings, and
// drops the prefixes of wrappers.
void add_state(CheckpointBuilder& builder, Node root);

}  // namespace shardkeep::tree
