#include "formats/tree/node.h"

#include <cmath>
#include <cstring>

#include "base/json.h"
#include "catalog/refusals.h"
#include "kernels/cast.h"
#include "tensor/subclasses.h"

namespace shardkeep::tree {
namespace {

constexpr std::string_view kDigits =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

std::string key_json(const Key& key) {
  return key.is_text ? Node::string(key.text).text : key.text;
}

Node node_of(const OrderedJson& json);

Node sequence_of(Node::Form form, const OrderedJson& items) {
  Node node{form};
  for (const OrderedJson& item : items) node.add({}, node_of(item));
  return node;
}

Node dict_of(std::string kind, const OrderedJson& pairs) {
  Node node{Node::kDict, std::move(kind)};
  for (const OrderedJson& pair : pairs) {
    const OrderedJson& key = pair.at(0);
    node.add(key.is_string() ? Key{key.get<std::string>()} : Key{to_json(node_of(key)), false},
             node_of(pair.at(1)));
  }
  return node;
}

Node node_of(const OrderedJson& json) {
  if (json.is_number_float()) return Node::real(json.get<double>());
  if (const auto digits = big_integer_in(json))
    return Node::value(tagged("$int", json_string(decimal_to_hex(*digits))));
  if (json.is_array()) return sequence_of(Node::kList, json);
  if (!json.is_object()) return Node::value(dump_json(json));
  if (json.size() != 1 || !json.begin().key().starts_with('$')) {
    Node node;
    for (const auto& [key, value] : json.items()) node.add({key}, node_of(value));
    return node;
  }
  const std::string& tag = json.begin().key();
  if (tag == "$instance") return node_of(json.front().at(1));
  if (tag == "$tuple") return sequence_of(Node::kTuple, json.front());
  if (tag == "$dict") return dict_of("", json.front());
  if (tag == "$ordered") return dict_of("OrderedDict", json.front());
  if (tag == "$counter") return dict_of("Counter", json.front());
  return Node::value(dump_json(json));
}

}  // namespace

bool Key::is_integer() const {
  return !is_text && parse_digits(text.starts_with('-') ? text.substr(1) : text).has_value();
}

Node Node::value(std::string json) { return {kValue, std::move(json), {}, {}}; }

Node Node::tensor(Item item) { return {kTensor, {}, std::move(item), {}}; }

Node Node::string(std::string_view text) { return value(dump_json(Json(text))); }

Node Node::real(double number) {
  if (std::isnan(number)) return value(tagged("$float", R"("nan")"));
  if (std::isinf(number)) return value(tagged("$float", number > 0 ? R"("inf")" : R"("-inf")"));
  const std::string digits = fmt::format("{}", number);
  return value(digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits);
}

Node Node::number(DType dtype, std::string bytes) {
  bytes.resize(static_cast<size_t>(size_of(dtype)));
  const DType part = real_dtype_of(dtype);
  if (is_float(part)) {
    std::array<double, 2> parts{};
    cast(reinterpret_cast<std::byte*>(parts.data()), DType::kFloat64,
         reinterpret_cast<const std::byte*>(bytes.data()), part, is_complex(dtype) ? 2 : 1);
    if (!is_complex(dtype)) return real(parts[0]);
    return value(
        tagged("$complex", fmt::format("[{},{}]", real(parts[0]).text, real(parts[1]).text)));
  }
  if (dtype == DType::kBool) return value(bytes[0] != 0 ? "true" : "false");
  const bool negative =
      name_of(dtype).starts_with("int") && static_cast<signed char>(bytes.back()) < 0;
  uint64_t bits = negative ? UINT64_MAX : 0;
  std::memcpy(&bits, bytes.data(), bytes.size());
  return negative ? value(std::to_string(static_cast<int64_t>(bits))) : node_of(OrderedJson(bits));
}

Node& Node::add(Key key, Node node) {
  members.push_back({std::move(key), std::move(node)});
  return members.back().node;
}

const Node* Node::find(std::string_view key) const {
  if (form != kDict) return nullptr;
  for (const Member& member : members) {
    if (member.key.is_text && member.key.text == key) return &member.node;
  }
  return nullptr;
}

Node* Node::find(std::string_view key) { return const_cast<Node*>(std::as_const(*this).find(key)); }

std::optional<Node> Node::take(std::string_view key) {
  const Node* found = find(key);
  if (found == nullptr) return std::nullopt;
  const auto member = std::ranges::find(members, found, [](const Member& m) { return &m.node; });
  Node node = std::move(member->node);
  members.erase(member);
  return node;
}

bool Node::is_subclass() const { return form == kDict && text.starts_with(kSubclassType); }

bool Node::has_tensors() const {
  return form == kTensor ||
         std::ranges::any_of(members, [](const Member& m) { return m.node.has_tensors(); });
}

std::string_view Node::described() const {
  for (const Member& member : members) {
    if (const std::string_view what = member.node.described(); !what.empty()) return what;
  }
  return describes;
}

void Node::describe_as(std::string_view name, std::string what) {
  take(kClassKey);
  members.insert(members.begin(), {{kClassKey}, string(name)})->node.describes = std::move(what);
}

std::optional<int64_t> Node::integer() const {
  return form == kValue ? parse_digits(text) : std::nullopt;
}

std::optional<std::string> Node::as_string() const {
  if (form != kValue || !text.starts_with('"')) return std::nullopt;
  return parse_json(text).get<std::string>();
}

Node under(std::string key, Node node) {
  Node root;
  root.add({std::move(key)}, std::move(node));
  return root;
}

std::string to_json(const Node& node, const std::function<std::string(const Item&)>& spell) {
  if (node.form == Node::kValue) return node.text;
  if (node.form == Node::kTensor) return spell ? spell(node.item) : "null";
  const bool is_dict = node.form == Node::kDict;
  const bool is_object =
      is_dict && node.text.empty() && std::ranges::all_of(node.members, [](const Member& member) {
        return member.key.is_text && !member.key.text.starts_with('$');
      });
  std::string json = is_object ? "{" : "[";
  for (const Member& member : node.members) {
    if (json.size() > 1) json += ',';
    if (is_dict) json += is_object ? key_json(member.key) + ':' : '[' + key_json(member.key) + ',';
    json += to_json(member.node, spell);
    if (is_dict && !is_object) json += ']';
  }
  json += is_object ? '}' : ']';
  if (is_object || node.form == Node::kList) return json;
  if (node.form == Node::kTuple) return tagged("$tuple", json);
  if (node.text.empty()) return tagged("$dict", json);
  return tagged(node.text == "Counter" ? "$counter" : "$ordered", json);
}

Node from_json(std::string_view json) {
  try {
    return node_of(parse_json<OrderedJson>(json));
  } catch (const Json::exception& error) {
    fail(Fault::kDamaged, "a plain value cannot be read: {}", printable(error.what()));
  }
}

std::string tagged(std::string_view tag, std::string_view json) {
  return fmt::format(R"({{"{}":{}}})", tag, json);
}

std::string to_base64(std::string_view bytes) {
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 3) {
    const size_t count = std::min<size_t>(3, bytes.size() - at);
    uint32_t bits = 0;
    for (size_t i = 0; i < 3; ++i) {
      bits = (bits << 8U) | (i < count ? static_cast<unsigned char>(bytes[at + i]) : 0U);
    }
    for (size_t i = 0; i < 4; ++i)
      text += i <= count ? kDigits[(bits >> (18 - (6 * i))) & 63U] : '=';
  }
  return text;
}

std::string from_base64(std::string_view text) {
  std::string bytes;
  size_t bits = 0;
  unsigned count = 0;
  for (const char c : text.substr(0, text.find('='))) {
    bits = (bits << 6U) | (kDigits.find(c) & 63U);
    count += 6;
    if (count < 8) continue;
    count -= 8;
    bytes += static_cast<char>(bits >> count);
  }
  return bytes;
}

}  // namespace shardkeep::tree
