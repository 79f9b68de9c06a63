// Turns the objects of an archive into a nested state. An object of a class that is not known here
// becomes a dict of its attributes, with the name of the class under "__class__". That member,
// like any other stand-in, is marked as a description, which no load gives out.
#pragma once

#include <map>
#include <set>

#include "formats/torch/archive.h"
#include "formats/tree/node.h"

namespace shardkeep::torch {

// Errors do not name the file.
class Unpickler {
 public:
  // Is asked first about each object, and returns nothing unless it is a tensor that it reads.
  using TensorReader = std::function<std::optional<tree::Node>(const pickle::Object&)>;

  Unpickler(const Archive& archive, CheckpointBuilder& builder, TensorReader read_tensor = {});

  // Tensors that are the same view of one storage get the same item.
  tree::Node node(const pickle::Object& object);

 private:
  using Object = pickle::Object;

  void spend(int64_t bytes);
  tree::Node convert(const Object& object);
  // Marks a value, or a dict of attributes, as standing for `what`.
  tree::Node description(tree::Node node, std::string what, std::string_view class_name = "");
  std::optional<tree::Node> tensor(const View& view);
  std::string hashable_json(const Object& object);
  tree::Node sequence(tree::Node::Form form, Object::Items items);
  void add_members(tree::Node& dict, Object::Items members);
  std::string set_json(std::string_view tag, Object::Items items);
  std::optional<std::string> bytes_of(const Object& object);
  std::optional<tree::Node> builtin(const Object& record);
  std::optional<tree::Node> numpy(const Object& record);
  std::optional<tree::Node> array(const Object& record, const Object& data, const Object& dtype,
                                  const Object& shape, bool by_columns);
  void add_weights(tree::Node& weights, const std::string& prefix, const Object& module);
  tree::Node record(const Object& object);

  const Archive& archive_;
  CheckpointBuilder& builder_;
  TensorReader read_tensor_;
  int64_t budget_;
  std::vector<const Object*> path_;
  std::map<std::tuple<int64_t, DType, Dims, Dims>, Item> tensors_;
  std::map<const Object*, Item> arrays_;
  std::set<std::string_view> noted_;
  size_t descriptions_ = 0;
  std::string last_described_;
};

}  // namespace shardkeep::torch
