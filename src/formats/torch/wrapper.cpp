#include "formats/torch/wrapper.h"

#include "tensor/subclasses.h"

namespace shardkeep::torch {
namespace {

using pickle::Object;
using pickle::Type;
using tree::Node;

bool is_pickled_tensor(const Object& object) {
  const std::string_view name = object.class_name();
  return name.starts_with("torch.") && name.find("._rebuild") != std::string_view::npos;
}

// The Python package has the same words.
bool is_named_as_table(std::string_view key) {
  constexpr std::array kTables = {"qmap", "nf4", "codebook", "lut", "table", "levels"};
  return std::ranges::any_of(kTables, [words = fmt::format("_{}_", key)](const char* table) {
    return words.find(fmt::format("_{}_", table)) != std::string::npos;
  });
}

Node list_of(const Dims& dims) {
  Node list{Node::kList};
  for (const int64_t size : dims) list.add({}, Node::value(std::to_string(size)));
  return list;
}

}  // namespace

std::optional<Wrapper> Wrapper::of(const Object& object) {
  if (!object.class_name().starts_with("torch._tensor._rebuild_from_type") ||
      object.argument(0).text != "torch._utils._rebuild_wrapper_subclass" ||
      object.argument(1).type != Type::kGlobal ||
      object.argument(1).text.starts_with("torch.distributed."))
    return std::nullopt;
  const Object& arguments = object.argument(2);
  const auto dtype = dtype_of(arguments.element(1));
  if (!dtype) return std::nullopt;
  Wrapper wrapper{object.argument(1).text, *dtype, dims_of(arguments.element(2)), {}, {}};
  check_shape(wrapper.shape);
  const auto add = [&](const Object& key, const Object& value) {
    (is_pickled_tensor(value) ? wrapper.inner : wrapper.others).emplace_back(key.string(), &value);
  };
  // The state of an object with __slots__ is a pair of dicts.
  const Object& state = object.argument(3);
  if (state.type == Type::kDict) state.for_each_member(add);
  if (state.type == Type::kTuple && state.items.size() == 2) {
    for (const Object* members : state.items) {
      if (members->type != Type::kDict && !members->is_none()) return std::nullopt;
      members->for_each_member(add);
    }
  }
  return wrapper.inner.empty() ? std::nullopt : std::optional(std::move(wrapper));
}

const Object* Wrapper::weight() const {
  if (!class_name.starts_with("torchao.") || !is_float(dtype) || size_of(dtype) < 2) return nullptr;
  const Object* found = nullptr;
  for (const auto& [key, tensor] : inner) {
    if (key == "_precomputed_scale") continue;  // It follows from the values.
    if (found != nullptr) return nullptr;
    found = tensor;
  }
  return found;
}

std::optional<Node> Wrapper::node(const Whole& whole,
                                  const std::function<Node(const Attribute&)>& read_inner,
                                  const std::function<Node(const Object&)>& read_other) const {
  Node attributes;
  for (const auto& [key, value] : others) attributes.add({std::string(key)}, read_other(*value));
  if (attributes.has_tensors()) return std::nullopt;
  Node record;
  record.add({"class"}, Node::string(class_name));
  record.add({"dtype"},
             Node::value(tree::tagged("$torch", fmt::format(R"(["dtype","{}"])", name_of(dtype)))));
  record.add({"shape"}, list_of(whole.shape));
  record.add({"local_shape"}, list_of(shape));
  record.add({"cuts"}, Node::value(whole.cuts));
  record.add({"is_plain"}, Node::value(attributes.described().empty() ? "true" : "false"));
  record.add({"attributes"}, std::move(attributes));
  Node node{Node::kDict, valid_utf8(fmt::format("{}{}", kSubclassType, class_name))};
  node.add({kSubclassKey}, Node::value(to_json(record)));
  for (const Attribute& tensor : inner) node.add({std::string(tensor.first)}, read_inner(tensor));
  return node;
}

bool Wrapper::is_uncut(std::string_view key, const Dims& inner_shape, const Dims& whole) const {
  const int64_t count = volume(inner_shape);
  if (shape == whole || inner_shape.empty() || count == 0 || is_named_as_table(key)) return true;
  const auto is_one_block = [&](const Attribute& attribute) {
    return attribute.first.ends_with("block_size") && attribute.second->type == Type::kInt &&
           attribute.second->number == volume(shape);
  };
  if (count == 1 ? std::ranges::any_of(others, is_one_block) : inner_shape.size() != shape.size())
    return false;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] != whole[d] && (shape[d] == 1 || (d < inner_shape.size() && inner_shape[d] != 1)))
      return false;
  }
  return true;
}

}  // namespace shardkeep::torch
