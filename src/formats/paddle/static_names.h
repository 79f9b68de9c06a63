// What PaddleNLP's AutoTrainer needs of a checkpoint besides its tensors.
#pragma once

#include <map>

#include "catalog/checkpoint.h"

namespace shardkeep::paddle {

// The name of the value that holds a `StaticNames`. `Checkpointing` saves one too.
constexpr const char* kStaticNamesKey = "static_names";

// Only the program that builds the model knows these, so they are taken from what it has saved.
struct StaticNames {
  std::map<std::string, std::string> parameters;  // By structured name.
  // Whether its Paddle has the classes of the metadata in flex_checkpoint, as from 3.2 on.
  bool flex_checkpoint = false;

  static StaticNames parse(const std::string& json);
  std::string json() const;
};

// `source` with the static names of `other` in place of any of its own.
Checkpoint with_static_names_of(Checkpoint source, const Checkpoint& other);

}  // namespace shardkeep::paddle
