// A nested state, as the formats that store one have it: dicts, lists, tensors and plain values.
#pragma once

#include "tensor/catalog.h"

namespace shardkeep::tree {

struct Key {
  std::string text;
  bool is_text = true;  // Otherwise `text` is the JSON of a number, a tuple or the like.

  static Key number(int64_t value) { return {std::to_string(value), false}; }
  bool is_integer() const;
};

struct Member;

struct Node {
  enum Form : uint8_t { kValue, kTensor, kDict, kList, kTuple };

  Form form = kDict;
  // A value's JSON. A dict's class, if it is OrderedDict or Counter, or for a writer the
  // "<module>.<class>" of an object with these attributes. The name of a tensor to be written.
  std::string text;
  Item item;                    // Of a tensor.
  std::vector<Member> members;  // The keys of a list or a tuple are not used.

  // Set on a value that only describes what the file has, such as "an object of the class a.B".
  std::string describes;

  static Node value(std::string json);
  static Node tensor(Item item);
  static Node string(std::string_view text);
  static Node real(double number);
  // The Python number with the value of one element of `dtype`.
  static Node number(DType dtype, std::string bytes);

  Node& add(Key key, Node node);
  // These search the members one by one.
  const Node* find(std::string_view key) const;
  Node* find(std::string_view key);
  std::optional<Node> take(std::string_view key);

  // Whether it is the dict that stands for one tensor of a subclass. `text` then has its type.
  bool is_subclass() const;
  bool is_one_tensor() const { return form == kTensor || is_subclass(); }
  bool has_tensors() const;
  // The first `describes` in it; empty if it is all as it was saved.
  std::string_view described() const;
  // Marks a dict as standing for `what`, which has the class `name`.
  void describe_as(std::string_view name, std::string what);
  std::optional<int64_t> integer() const;
  std::optional<std::string> as_string() const;
};

struct Member {
  Key key;
  Node node;
};

// A dict with `node` as its one member.
Node under(std::string key, Node node);

// The node as a plain value, spelled as the Python package would. `spell` gives that of a tensor.
std::string to_json(const Node& node, const std::function<std::string(const Item&)>& spell = {});

// Takes a plain value apart, down to what is neither a dict, a list nor a tuple.
Node from_json(std::string_view json);

// {"<tag>":<json>}.
std::string tagged(std::string_view tag, std::string_view json);

std::string to_base64(std::string_view bytes);
std::string from_base64(std::string_view text);

}  // namespace shardkeep::tree
