// JSON for the few files that read or write it. This header is heavy: keep it out of headers.
#pragma once

#include <nlohmann/json.hpp>

#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {

using Json = nlohmann::json;
// Keeps its keys in order, but finds them in linear time: for small objects.
using OrderedJson = nlohmann::ordered_json;

// Parses `text`, refusing nesting deep enough to exhaust the stack of code that walks the result.
template <typename J = Json>
J parse_json(std::string_view text) {
  constexpr int kMostDepth = 1000;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (in_string) continue;
    if (c == ']' || c == '}') --depth;
    if ((c == '[' || c == '{') && ++depth > kMostDepth) fail(Fault::kDamaged, "nested too deeply");
  }
  return J::parse(text);
}

// Runs `read`, which interprets the file at `path`. Whatever it rejects is damage to that file.
template <typename Read>
auto interpreting(std::string_view path, const Read& read) {
  try {
    return read();
  } catch (const Json::exception& error) {
    fail(Fault::kDamaged, "{} is damaged: {}", quote(path), printable(error.what()));
  } catch (const Error& error) {
    if (error.is_inconclusive()) throw;
    fail(Fault::kDamaged, "{} is damaged: {}", quote(path), error.what());
  }
}

// Nothing if it is not a JSON object. Python may write Infinity, for one.
inline std::optional<OrderedJson> json_object_in(std::string_view text) {
  OrderedJson json;
  ignore_errors([&] { json = interpreting("", [&] { return parse_json<OrderedJson>(text); }); });
  return json.is_object() ? std::optional(json) : std::nullopt;
}

// A whole number from `least` to `most`. (The library would turn 1.5 into 1 in silence.)
template <typename J>
int64_t json_int(const J& json, int64_t least = 0, int64_t most = INT64_MAX) {
  const bool fits = json.is_number_integer() &&
                    (!json.is_number_unsigned() || json.template get<uint64_t>() <= INT64_MAX);
  if (!fits || json.template get<int64_t>() < least || json.template get<int64_t>() > most) {
    fail(Fault::kDamaged, "expected a whole number from {} to {}", least, most);
  }
  return json.template get<int64_t>();
}

inline std::string json_string(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace shardkeep
