#include "base/json.h"

#include <cmath>
#include <unordered_map>

namespace shardkeep {
namespace {

// The library's lexer knows no NaN or Infinity, so each becomes a null that is told by its number.
using NonFiniteByNull = std::unordered_map<size_t, double>;

NonFiniteByNull replace_non_finite(std::string_view text, std::string& replaced) {
  constexpr std::array<std::pair<std::string_view, double>, 4> kWords = {
      {{"null", 0}, {"NaN", NAN}, {"Infinity", INFINITY}, {"-Infinity", -INFINITY}}};
  NonFiniteByNull found;
  size_t nulls = 0;
  bool in_string = false;
  for (size_t length = 0; !text.empty(); text.remove_prefix(std::min(length, text.size()))) {
    if (text[0] == '"') in_string = !in_string;
    length = text[0] == '\\' ? 2 : 1;
    std::string_view spelled = text.substr(0, length);
    for (const auto& [word, value] : kWords) {
      if (in_string || !text.starts_with(word)) continue;
      if (value != 0) found[nulls] = value;
      ++nulls;
      length = word.size();
      spelled = "null";
    }
    replaced += spelled;
  }
  return found;
}

// Builds a document from the events of the library's parser, whose interface names its methods.
template <typename J>
struct DocumentBuilder {
  bool null() {
    const auto found = non_finite.find(nulls++);
    return put(found == non_finite.end() ? J() : J(found->second));
  }
  bool boolean(bool value) { return put(value); }
  bool number_integer(int64_t value) { return put(value); }
  bool number_unsigned(uint64_t value) { return put(value); }
  bool number_float(double value, const std::string& text) {
    const bool is_integer = text.find_first_not_of("-0123456789") == std::string::npos;
    return put(is_integer ? big_integer_json<J>(text) : J(value));
  }
  bool string(const std::string& value) { return put(value); }
  bool binary(const typename J::binary_t& /*value*/) { return false; }
  bool start_object(size_t /*size*/) { return enter(J::object()); }
  bool start_array(size_t /*size*/) { return enter(J::array()); }
  bool end_object() { return end_array(); }
  bool end_array() {
    open.pop_back();
    return true;
  }
  // Of two members with one key the later counts, as in Python.
  bool key(const std::string& name) {
    auto& members = open.back().json->template get_ref<typename J::object_t&>();
    if constexpr (std::is_same_v<J, OrderedJson>) {
      const auto [at, added] = open.back().positions.try_emplace(name, std::ssize(members));
      if (added) members.emplace_back(name, J());
      next = &members.begin()[at->second].second;
    } else {
      next = &members[name];
    }
    return true;
  }
  template <typename Exception>
  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Exception& error) {
    throw Exception(error);
  }

  bool put(J value) {
    if (!open.empty() && open.back().json->is_array()) next = &open.back().json->emplace_back();
    *next = std::move(value);
    return true;
  }
  bool enter(J container) {
    constexpr size_t kMostDepth = 1000;
    if (open.size() == kMostDepth) fail(Fault::kDamaged, "nested too deeply");
    put(std::move(container));
    open.push_back({next});
    return true;
  }

  struct Container {
    J* json;
    std::unordered_map<std::string, ptrdiff_t> positions;  // Keeps a large OrderedJson linear.
  };
  J* next;  // Where the next value goes.
  NonFiniteByNull non_finite;
  size_t nulls = 0;
  std::vector<Container> open;
};

template <typename J>
std::string scalar_text(const J& json) {
  if (const auto digits = big_integer_in(json)) return *digits;
  const double number = json.is_number_float() ? json.template get<double>() : 0;
  if (std::isnan(number)) return "NaN";
  if (std::isinf(number)) return number > 0 ? "Infinity" : "-Infinity";
  return json.dump(-1, ' ', true, J::error_handler_t::replace);
}

// `margin` starts a line at this depth, and `step` is what each level adds to it.
template <typename J>
void append_json(std::string& out, const J& json, const std::string& margin,
                 const std::string& step) {
  if (!json.is_structured() || json.empty()) {
    out += scalar_text(json);
    return;
  }
  out += json.is_object() ? '{' : '[';
  for (auto member = json.begin(); member != json.end(); ++member) {
    out.append(member == json.begin() ? "" : ",").append(margin).append(step);
    if (json.is_object()) out += scalar_text(J(member.key())) + (margin.empty() ? ":" : ": ");
    append_json(out, *member, margin + step, step);
  }
  out += margin + (json.is_object() ? '}' : ']');
}

}  // namespace

template <typename J>
J parse_json(std::string_view text, JsonDialect dialect) {
  J root;
  DocumentBuilder<J> builder{&root};
  std::string replaced;
  const auto has = [&](std::string_view word) { return text.find(word) != std::string_view::npos; };
  if (dialect == JsonDialect::kPython && (has("NaN") || has("Infinity"))) {
    builder.non_finite = replace_non_finite(text, replaced);
    text = replaced;
  }
  J::sax_parse(text, &builder);
  return root;
}

template <typename J>
std::string dump_json(const J& json, int indent) {
  std::string out;
  append_json(out, json, indent < 0 ? "" : "\n",
              std::string(static_cast<size_t>(std::max(indent, 0)), ' '));
  return out;
}

template Json parse_json(std::string_view, JsonDialect);
template OrderedJson parse_json(std::string_view, JsonDialect);
template std::string dump_json(const Json&, int);
template std::string dump_json(const OrderedJson&, int);

}  // namespace shardkeep
