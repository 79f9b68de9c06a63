// Sorts the tensors of a LoRA adapter by what they do to the base model.
#pragma once

#include <map>

#include "tensor/catalog.h"

namespace shardkeep::hf {

// The tensors of one wrapper that PEFT has put around a module.
struct LoraLayer {
  std::string module;
  Item a;
  Item b;
  Item bias;  // These two have no spec if the adapter lacks them.
  Item magnitude;
  bool is_embedding = false;
};

// Keys and modules are named as in the model without the adapter.
struct LoraTensors {
  // Fails for a tensor that is not known, and for an adapter that is incomplete.
  explicit LoraTensors(const std::vector<Entry>& adapter);

  // A module has one for each of its parameters that is targeted as such.
  std::multimap<std::string, LoraLayer> layers;
  std::map<std::string, Item> tokens;  // Trained rows, by module.
  std::map<std::string, Item> whole;   // Tensors that take the place of the base's, by key.
  // The tensors of modules that have a trained copy, which only their ties still use.
  std::map<std::string, Item> originals;
};

}  // namespace shardkeep::hf
