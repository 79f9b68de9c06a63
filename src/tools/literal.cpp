#include "tools/literal.h"

#include "base/json.h"
#include "formats/tree/node.h"

namespace shardkeep {
namespace {

template <typename Real>
std::string real_literal(Real number) {
  const std::string digits = fmt::format("{}", number);
  return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
}

std::string quoted_literal(std::string_view text, bool is_bytes) {
  const char mark = text.find('\'') != SIZE_MAX && text.find('"') == SIZE_MAX ? '"' : '\'';
  std::string out(1, mark);
  for (const char c : text) {
    if (const size_t at = std::string_view("\n\r\t").find(c); at != SIZE_MAX) {
      out += {'\\', "nrt"[at]};
    } else if (is_bytes && static_cast<unsigned char>(c) >= 0x80) {
      out += fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
    } else {
      out += c == mark || c == '\\' ? std::string{'\\', c} : std::string{c};
    }
  }
  return (is_bytes ? "b" : "") + out + mark;
}

std::string literal_of(const OrderedJson& json);

// The members of an array or an object, with commas. `has_pairs` is for [[key, value], ...].
std::string members_of(const OrderedJson& json, bool has_pairs = false) {
  std::string out;
  for (auto member = json.begin(); member != json.end(); ++member) {
    if (!out.empty()) out += ", ";
    if (json.is_object()) out += quoted_literal(member.key(), false) + ": ";
    if (has_pairs) out += literal_of(member->at(0)) + ": ";
    out += literal_of(has_pairs ? member->at(1) : *member);
  }
  return out;
}

// docs/format.md lists the tags.
std::string tagged_literal(const std::string& tag, const OrderedJson& content) {
  const auto text = [](const OrderedJson& json) { return json.get<std::string>(); };
  const auto bytes = [&](const OrderedJson& json) {
    return quoted_literal(tree::from_base64(text(json)), true);
  };
  if (tag == "$int") return hex_to_decimal(text(content));
  if (tag == "$float") return text(content);
  if (tag == "$bytes") return bytes(content);
  if (tag == "$bytearray") return "bytearray(" + bytes(content) + ")";
  if (tag == "$bytesio") {
    const std::string at = content.at(1) == 0 ? "" : " at position " + literal_of(content.at(1));
    return "BytesIO(" + bytes(content.at(0)) + ")" + at;
  }
  if (tag == "$tuple") return "(" + members_of(content) + (content.size() == 1 ? ",)" : ")");
  if (tag == "$set") return content.empty() ? "set()" : "{" + members_of(content) + "}";
  if (tag == "$frozenset") return "frozenset({" + members_of(content) + "})";
  if (tag == "$dict") return "{" + members_of(content, true) + "}";
  if (tag == "$ordered") return "OrderedDict({" + members_of(content, true) + "})";
  if (tag == "$counter") return "Counter({" + members_of(content, true) + "})";
  if (tag == "$complex" || tag == "$range" || tag == "$timedelta")
    return tag.substr(1) + "(" + members_of(content) + ")";
  if (tag == "$path") return "Path(" + literal_of(content) + ")";
  if (tag == "$datetime" || tag == "$date" || tag == "$time")
    return fmt::format("{}.fromisoformat({})", tag.substr(1), literal_of(content));
  const OrderedJson& last = content.at(1);
  if (tag == "$deque") {
    return fmt::format("deque({}{})", literal_of(content.at(0)),
                       last.is_null() ? "" : ", maxlen=" + literal_of(last));
  }
  const std::string kind = text(content.at(0));
  if (tag == "$numpy") {
    const DType dtype = parse_dtype(kind);
    const auto number =
        parse_json<OrderedJson>(tree::Node::number(dtype, tree::from_base64(text(last))).text);
    const bool is_short = number.is_number_float() && size_of(dtype) < 8;
    return fmt::format("np.{}({})", kind,
                       is_short ? real_literal(number.get<float>()) : literal_of(number));
  }
  if (tag == "$instance" || tag == "$enum") {  // Its kind is "<module>:<class>:<detail>".
    const std::string rest = kind.substr(kind.find(':') + 1);
    const std::string name = rest.substr(0, rest.find(':'));
    if (tag == "$enum" && last.is_string()) return name + "." + text(last);
    if (tag == "$enum") return fmt::format("{}({})", name, literal_of(content.at(2)));
    const std::string arguments =
        last.contains("$tuple") ? members_of(last.front()) : literal_of(last);
    return fmt::format("{}({})", name, arguments);
  }
  if (tag != "$torch") fail(Fault::kInvalid, "the tag is unknown");
  if (kind == "dtype") return "torch." + text(last);
  if (kind == "size") return "torch.Size([" + members_of(last.at("$tuple")) + "])";
  if (kind == "device") return "torch.device(" + literal_of(last) + ")";
  return fmt::format("torch.tensor({}, dtype={})", literal_of(last), literal_of(content.at(2)));
}

std::string literal_of(const OrderedJson& json) {
  if (json.is_null()) return "None";
  if (json.is_boolean()) return json.get<bool>() ? "True" : "False";
  if (json.is_number_float()) return real_literal(json.get<double>());
  if (json.is_string()) return quoted_literal(json.get_ref<const std::string&>(), false);
  if (json.is_array()) return "[" + members_of(json) + "]";
  if (!json.is_object()) return dump_json(json);
  const bool is_tag = json.size() == 1 && json.begin().key().starts_with('$');
  return is_tag ? tagged_literal(json.begin().key(), json.front()) : "{" + members_of(json) + "}";
}

}  // namespace

std::string python_literal(std::string_view json, size_t most) {
  std::string text(json);
  ignore_errors(
      [&] { text = interpreting("", [&] { return literal_of(parse_json<OrderedJson>(json)); }); });
  return shorten(printable(text.substr(0, 8 * most)), most);
}

}  // namespace shardkeep
