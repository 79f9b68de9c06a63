// A tensor subclass with no memory of its own, as a pickle has it: a class, and attributes.
#pragma once

#include "formats/torch/archive.h"
#include "formats/tree/node.h"

namespace shardkeep::torch {

struct Wrapper {
  using Attribute = std::pair<std::string_view, const pickle::Object*>;

  std::string_view class_name;
  DType dtype = DType::kUInt8;
  Dims shape;
  std::vector<Attribute> inner;  // The attributes that are tensors.
  std::vector<Attribute> others;

  // Returns nothing unless `object` is one, with some inner tensor. A DTensor does not count.
  static std::optional<Wrapper> of(const pickle::Object& object);

  // For torchao's wrappers that only change how a weight is multiplied or gathered: the inner
  // tensor that has the values, if it also has the wrapper's dtype and shape. Otherwise null.
  const pickle::Object* weight() const;

  // Where it is one rank's shard of a DTensor.
  struct Whole {
    Dims shape;
    std::string cuts = "[]";  // JSON: the size, dimension and split factor of each axis.
  };
  // Returns what a save of the live tensor would store: a record, and the inner tensors. It returns
  // nothing if another attribute holds tensors.
  std::optional<tree::Node> node(
      const Whole& whole, const std::function<tree::Node(const Attribute&)>& read_inner,
      const std::function<tree::Node(const pickle::Object&)>& read_other) const;

  // Whether each shard of `whole` has all of an inner tensor, as of a table or of a single scale.
  bool is_uncut(std::string_view key, const Dims& inner_shape, const Dims& whole) const;
};

}  // namespace shardkeep::torch
