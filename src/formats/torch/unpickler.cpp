#include "formats/torch/unpickler.h"

#include "catalog/limits.h"
#include "formats/torch/signs.h"
#include "formats/torch/wrapper.h"
#include "tensor/items.h"

namespace shardkeep::torch {
namespace {

using pickle::Type;
using tree::Node;
using tree::tagged;

std::string quoted_base64(std::string_view bytes) { return '"' + tree::to_base64(bytes) + '"'; }

std::string big_int_json(std::string_view bytes) {
  const bool negative = static_cast<signed char>(bytes.back()) < 0;
  std::string digits;
  unsigned carry = negative ? 1 : 0;
  for (const char c : bytes) {
    const unsigned byte = (static_cast<unsigned char>(c) ^ (negative ? 0xFFU : 0)) + carry;
    carry = byte >> 8U;
    digits += fmt::format("{:x}{:x}", byte & 15U, (byte >> 4U) & 15U);
  }
  digits.erase(std::max<size_t>(digits.find_last_not_of('0') + 1, 1));
  std::ranges::reverse(digits);
  return tagged("$int", fmt::format(R"("{}0x{}")", negative ? "-" : "", digits));
}

std::string latin1_of(std::string_view text) {
  std::string bytes;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned code = static_cast<unsigned char>(text[i]);
    if (code >= 0x80 && ++i < text.size()) {
      code = (code << 6U) | (static_cast<unsigned char>(text[i]) & 0x3FU);
    }
    bytes += static_cast<char>(code);
  }
  return bytes;
}

// From numpy.dtype("f4") and its byte order.
std::optional<DType> numpy_dtype(const pickle::Object& record) {
  const pickle::Object& state = record.part(pickle::Object::kState);
  const std::string_view code = record.argument(0).text;
  if (record.class_name() != "numpy.dtype" || code.size() < 2 || state.items.size() < 2 ||
      state.type != Type::kTuple || state.items[1]->text == ">") {
    return std::nullopt;
  }
  if (code == "b1") return DType::kBool;
  const auto bytes = code.size() <= 3 ? parse_digits(code.substr(1)) : std::nullopt;
  for (const std::string_view kind : {"int", "uint", "float", "complex"}) {
    if (bytes && kind[0] == code[0]) return find_dtype(fmt::format("{}{}", kind, *bytes * 8));
  }
  return std::nullopt;
}

bool is_module(const pickle::Object& object) {
  return object.type == Type::kRecord && object.find("_parameters") != nullptr &&
         object.find("_buffers") != nullptr && object.find("_modules") != nullptr;
}

}  // namespace

Unpickler::Unpickler(const Archive& archive, CheckpointBuilder& builder, TensorReader read_tensor)
    : archive_(archive),
      builder_(builder),
      read_tensor_(std::move(read_tensor)),
      budget_(kLeastExpansionAllowed +
              (std::min(archive.document().size(), kLargestExpansion / kMostExpansion) *
               kMostExpansion)) {}

void Unpickler::spend(int64_t bytes) {
  budget_ -= bytes;
  if (budget_ < 0) {
    fail(Fault::kDamaged,
         "listing what it holds would take more memory than the limit for its size");
  }
}

Node Unpickler::description(Node node, std::string what, std::string_view class_name) {
  spend(std::ssize(what));
  ++descriptions_;
  last_described_ = what;
  node.form == Node::kDict ? node.describe_as(class_name, std::move(what))
                           : void(node.describes = std::move(what));
  return node;
}

Node Unpickler::node(const Object& object) {
  spend(static_cast<int64_t>(sizeof(tree::Member)) + std::ssize(path_));
  if (object.items.empty()) return convert(object);
  if (std::ranges::find(path_, &object) != path_.end())
    return description(Node::string("(holds itself)"), "a container that holds itself");
  if (std::ssize(path_) >= kDeepestNesting) {
    fail(Fault::kDamaged, "it is nested deeper than the limit of {}", kDeepestNesting);
  }
  path_.push_back(&object);
  const size_t before = descriptions_;
  Node converted = convert(object);
  // A set, for one, is spelled as one value with all that is in it.
  if (descriptions_ > before && converted.form == Node::kValue)
    converted.describes = last_described_;
  path_.pop_back();
  return converted;
}

Node Unpickler::convert(const Object& object) {
  if (auto known = read_tensor_ ? read_tensor_(object) : std::nullopt) {
    spend(kKiB);
    return std::move(*known);
  }
  if (const auto view = archive_.signed_view(object)) {
    if (auto known = tensor(*view)) return std::move(*known);
  }
  spend(2 * std::max(object.size, std::ssize(object.text)));
  switch (object.type) {
    case Type::kNone:
      return Node::value("null");
    case Type::kBool:
      return Node::value(object.is_true() ? "true" : "false");
    case Type::kInt:
      return Node::value(std::to_string(object.number));
    case Type::kBigInt:
      return Node::value(big_int_json(object.text));
    case Type::kFloat:
      return Node::real(object.real());
    case Type::kString:
      return Node::string(archive_.document().payload(object));
    case Type::kBytes:
    case Type::kByteArray:
      return Node::value(tagged(object.type == Type::kBytes ? "$bytes" : "$bytearray",
                                quoted_base64(archive_.document().payload(object))));
    case Type::kTuple:
      return sequence(Node::kTuple, object.items);
    case Type::kList:
      return sequence(Node::kList, object.items);
    case Type::kSet:
      return Node::value(set_json("$set", object.items));
    case Type::kFrozenSet:
      return Node::value(set_json("$frozenset", object.items));
    case Type::kGlobal:
      if (const auto dtype = dtype_of(object)) {
        return Node::value(tagged("$torch", fmt::format(R"(["dtype","{}"])", name_of(*dtype))));
      }
      return description(Node::string(object.text),
                         fmt::format("the class or function {}", object.text));
    case Type::kPersistent:
      return description(Node::value(to_json(node(*object.items[0]))),
                         "a reference to an object outside the pickle");
    case Type::kRecord:
      return record(object);
    case Type::kDict:
      break;
  }
  Node dict;
  add_members(dict, object.items);
  return dict;
}

std::optional<Node> Unpickler::tensor(const View& view) {
  spend(kKiB);
  if (view.is_negated || view.is_conjugated) {
    const auto item = with_signs_applied(view, builder_.checkpoint().sources);
    return item ? std::optional(Node::tensor(*item)) : std::nullopt;
  }
  if (volume(view.shape) == 0) return Node::tensor(view.item());
  Item& item = tensors_[{view.offset, view.dtype, view.shape, view.strides}];
  if (!item.spec) item = view.item();
  return Node::tensor(item);
}

Node Unpickler::sequence(Node::Form form, Object::Items items) {
  // A long run of numbers, such as a sampler's indices, is not worth a node for each.
  constexpr size_t kMany = 1024;
  const auto is_number = [](const Object* o) {
    return o->type == Type::kInt || o->type == Type::kFloat;
  };
  if (items.size() > kMany && std::ranges::all_of(items, is_number)) {
    std::string json;
    for (const Object* item : items) json += (json.empty() ? '[' : ',') + convert(*item).text;
    json += ']';
    spend(2 * std::ssize(json));
    return Node::value(form == Node::kTuple ? tagged("$tuple", json) : json);
  }
  Node list{form};
  for (const Object* item : items) list.add({}, node(*item));
  return list;
}

std::string Unpickler::hashable_json(const Object& object) {
  const Node converted = node(object);
  if (converted.has_tensors()) description(Node::value(""), "a tensor as a key or in a set");
  return to_json(converted);
}

void Unpickler::add_members(Node& dict, Object::Items members) {
  std::string described_key;
  for (size_t i = 0; i + 1 < members.size(); i += 2) {
    const Object& key = *members[i];
    spend(key.size);
    const size_t before = descriptions_;
    tree::Key spelled = key.type == Type::kString ? tree::Key{archive_.document().payload(key)}
                                                  : tree::Key{hashable_json(key), false};
    if (descriptions_ > before) described_key = last_described_;
    dict.add(std::move(spelled), node(*members[i + 1]));
  }
  if (!described_key.empty()) dict.describe_as("builtins.dict", described_key);
}

std::string Unpickler::set_json(std::string_view tag, Object::Items items) {
  std::vector<std::string> texts;
  for (const Object* item : items) texts.push_back(hashable_json(*item));
  std::ranges::sort(texts);
  Node list{Node::kList};
  for (std::string& text : texts) list.add({}, Node::value(std::move(text)));
  return tagged(tag, to_json(list));
}

std::optional<std::string> Unpickler::bytes_of(const Object& object) {
  const bool encoded = object.class_name() == "_codecs.encode";
  const Object& held = encoded ? object.argument(0) : object;
  if (held.type == Type::kString || held.type == Type::kBytes || held.type == Type::kByteArray) {
    spend(held.size);
    const std::string payload = archive_.document().payload(held);
    return encoded ? latin1_of(payload) : payload;
  }
  const bool empty = object.class_name() == "builtins.bytes" && object.argument(0).is_none();
  return empty || object.is_none() ? std::optional<std::string>("") : std::nullopt;
}

std::optional<Node> Unpickler::builtin(const Object& record) {
  const std::string_view name = record.class_name();
  const Object& first = record.argument(0);
  const auto arguments = [&] {
    return to_json(sequence(Node::kList, record.part(Object::kArguments).items));
  };
  if (name == "collections.OrderedDict" || name == "collections.defaultdict" ||
      name == "collections.Counter") {
    Node dict{Node::kDict,
              name.ends_with("dict") ? "" : std::string(name.substr(name.find('.') + 1))};
    add_members(dict, first.type == Type::kDict ? first.members() : record.members());
    return dict;
  }
  if (name == "_codecs.encode" || name == "builtins.bytes" || name == "builtins.bytearray") {
    const bool array = name == "builtins.bytearray";
    const auto bytes = bytes_of(array ? first : record);
    if (bytes) return Node::value(tagged(array ? "$bytearray" : "$bytes", quoted_base64(*bytes)));
  }
  if ((name == "builtins.set" || name == "builtins.frozenset") && first.is_sequence()) {
    return Node::value(set_json(name == "builtins.set" ? "$set" : "$frozenset", first.elements()));
  }
  if (name == "builtins.complex") return Node::value(tagged("$complex", arguments()));
  if (name == "builtins.range" || name == "builtins.xrange") {
    return Node::value(tagged("$range", arguments()));
  }
  if (name == "collections.deque") {
    Node list = sequence(Node::kList, record.part(Object::kAppended).items);
    if (list.has_tensors()) return list;
    return Node::value(
        tagged("$deque", fmt::format("[{},{}]", to_json(list), to_json(node(record.argument(1))))));
  }
  const Object& state = record.part(Object::kState);
  if (name == "_io.BytesIO" && state.type == Type::kTuple && state.items.size() == 3 &&
      state.element(2).members().empty()) {
    if (const auto bytes = bytes_of(state.element(0))) {
      return Node::value(tagged(
          "$bytesio", fmt::format("[{},{}]", quoted_base64(*bytes), state.element(1).integer())));
    }
  }
  if (name == "torch.torch_version.TorchVersion" && first.type == Type::kString) return node(first);
  if (name == "torch.Size") {
    return Node::value(tagged("$torch", fmt::format(R"(["size",{}])", to_json(node(first)))));
  }
  if (name == "torch.device" && first.type == Type::kString) {
    std::string device(first.text);
    if (record.argument(1).type == Type::kInt)
      device += fmt::format(":{}", record.argument(1).number);
    return Node::value(
        tagged("$torch", fmt::format(R"(["device",{}])", Node::string(device).text)));
  }
  if (name.starts_with("pathlib.") && name.ends_with("Path")) {
    std::string path;
    for (const Object* part : record.part(Object::kArguments).items) {
      spend(part != nullptr ? part->size : 0);
      if (part != nullptr) path = join_path(path, part->text);
    }
    return Node::value(tagged("$path", Node::string(path).text));
  }
  return std::nullopt;
}

std::optional<Node> Unpickler::array(const Object& record, const Object& data, const Object& dtype,
                                     const Object& shape, bool by_columns) {
  const auto known = numpy_dtype(dtype);
  if (!known) return std::nullopt;
  spend(kKiB);
  if (const auto found = arrays_.find(&record); found != arrays_.end()) {
    return Node::tensor(found->second);
  }
  const Spec spec = tensor_spec(*known, dims_of(shape), "numpy");
  Dims order = spec.shape;
  if (by_columns) std::ranges::reverse(order);
  Dims strides = dense_strides(order, size_of(*known));
  if (by_columns) std::ranges::reverse(strides);
  // Protocol 2 has no bytes, and spells them as text.
  const auto decoded = data.type == Type::kRecord ? bytes_of(data) : std::nullopt;
  if ((decoded ? std::ssize(*decoded) : data.size) != spec.bytes()) {
    fail(Fault::kDamaged, "an array of shape {} has too few or too many bytes",
         to_string(spec.shape));
  }
  return Node::tensor(arrays_[&record] =
                          decoded ? builder_.add_in_memory(spec, strides, *decoded)
                                  : tensor_item(spec, archive_.source(), data.number, strides));
}

std::optional<Node> Unpickler::numpy(const Object& record) {
  const std::string_view name = record.class_name();
  if (!name.starts_with("numpy.")) return std::nullopt;
  const Object& state = record.part(Object::kState);
  if (name.ends_with(".multiarray._reconstruct") && state.type == Type::kTuple &&
      state.items.size() == 5) {
    return array(record, state.element(4), state.element(2), state.element(1),
                 state.element(3).is_true());
  }
  if (name.ends_with(".numeric._frombuffer") && record.argument(4).is_none()) {
    return array(record, record.argument(0), record.argument(1), record.argument(2),
                 record.argument(3).text == "F");
  }
  const auto dtype = numpy_dtype(record.argument(0));
  const auto bytes = dtype ? bytes_of(record.argument(1)) : std::nullopt;
  if (!name.ends_with(".multiarray.scalar") || !dtype || !bytes) return std::nullopt;
  return Node::value(
      tagged("$numpy", fmt::format(R"(["{}",{}])", name_of(*dtype), quoted_base64(*bytes))));
}

// What the module's state_dict would hold.
void Unpickler::add_weights(Node& weights, const std::string& prefix, const Object& module) {
  spend(kKiB + std::ssize(prefix));
  if (std::ranges::count(prefix, '.') >= kDeepestNesting) {
    fail(Fault::kDamaged, "its modules are nested deeper than the limit of {}", kDeepestNesting);
  }
  const Object& transient = module["_non_persistent_buffers_set"];
  std::set<std::string_view> left_out;
  for (const Object* name :
       (transient.type == Type::kSet ? transient : transient.argument(0)).items) {
    spend(kKiB / 16);
    if (name != nullptr) left_out.insert(name->text);
  }
  for (const std::string_view kind : {"_parameters", "_buffers"}) {
    module[kind].for_each_member([&](const Object& key, const Object& value) {
      spend(std::ssize(prefix) + key.size + 1);
      if (value.is_none() || left_out.contains(key.text)) return;
      weights.add({prefix + std::string(key.string())}, node(value));
    });
  }
  module["_modules"].for_each_member([&](const Object& key, const Object& child) {
    spend(1);
    if (is_module(child)) add_weights(weights, fmt::format("{}{}.", prefix, key.string()), child);
  });
}

Node Unpickler::record(const Object& object) {
  if (auto known = builtin(object)) return std::move(*known);
  if (auto known = numpy(object)) return std::move(*known);
  if (const auto wrapper = Wrapper::of(object)) {
    spend(kKiB + std::ssize(wrapper->class_name));
    for (const auto& attributes : {wrapper->inner, wrapper->others}) {
      for (const auto& [key, value] : attributes) spend(std::ssize(key));
    }
    auto known = wrapper->node(
        {wrapper->shape}, [&](const Wrapper::Attribute& inner) { return node(*inner.second); },
        [&](const Object& other) { return node(other); });
    if (known) return std::move(*known);
  }
  Node dict;
  if (is_module(object)) {
    add_weights(dict, "", object);
    return dict;
  }
  std::string_view name = object.class_name();
  const Object& arguments = object.part(Object::kArguments);
  const Object& state = object.part(Object::kState);
  const Object& assigned = object.part(Object::kAssigned);

  spend(std::ssize(name));
  if (!arguments.items.empty()) dict.add({"__args__"}, node(arguments));
  add_members(dict, object.members());
  if (!state.is_none() && state.type != Type::kDict) dict.add({"__state__"}, node(state));
  if (!object.part(Object::kAppended).is_none()) {
    dict.add({"__items__"}, node(object.part(Object::kAppended)));
  }
  // A subclass of dict is only that.
  const bool is_dict = !assigned.is_none() && arguments.items.empty() &&
                       (state.is_none() || state.type == Type::kDict);
  if (is_dict) return dict;
  const std::string_view class_name = name;
  if (name.starts_with("torch._tensor._rebuild_from_type")) name = object.argument(1).text;
  const bool is_tensor =
      class_name.starts_with("torch.") &&
      (class_name.find("_rebuild") != std::string_view::npos || name.ends_with("Tensor"));
  if (is_tensor && noted_.insert(name).second) {
    builder_.note("", fmt::format("{} has tensors that are not plain dense ones ({}), and only "
                                  "their parts are listed",
                                  quote(archive_.path()), printable(name)));
  }
  return description(std::move(dict),
                     is_tensor ? fmt::format("a tensor that is not a plain dense one ({})", name)
                               : fmt::format("an object of the class {}", name),
                     class_name);
}

}  // namespace shardkeep::torch
