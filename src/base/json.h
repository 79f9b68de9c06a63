// Reads and writes JSON. This header is slow to compile, so include it only from source files.
#pragma once

#include <nlohmann/json.hpp>

#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {

using Json = nlohmann::json;
// Keeps its keys in order, but takes linear time to find one.
using OrderedJson = nlohmann::ordered_json;

enum class JsonDialect : uint8_t {
  kPython,  // Also NaN, Infinity and -Infinity, which Python's json module writes.
  kStrict,  // For text that goes into a checkpoint, or that only Shardkeep writes.
};

// The one JSON parser, for a Json or an OrderedJson. It skips a byte order mark, and refuses
// nesting deep enough to exhaust the stack of code that walks the result. An integer that does not
// fit in 64 bits stays exact: see `big_integer_in`.
template <typename J = Json>
J parse_json(std::string_view text, JsonDialect dialect = JsonDialect::kPython);

// The inverse of `parse_json`, in ASCII. Use it for whatever was parsed: the library's own `dump`
// would write NaN as null, and a big integer as an object. A negative `indent` gives one line.
template <typename J>
std::string dump_json(const J& json, int indent = -1);

// The library has no type for an integer beyond 64 bits, so its decimal digits are kept as a binary
// value, which JSON text cannot otherwise give.
template <typename J>
J big_integer_json(std::string_view digits) {
  return J::binary(std::vector<uint8_t>(digits.begin(), digits.end()));
}

// The decimal digits of an integer that does not fit in an int64_t; nothing for any other value.
template <typename J>
std::optional<std::string> big_integer_in(const J& json) {
  if (json.is_binary()) return std::string(json.get_binary().begin(), json.get_binary().end());
  const bool is_big = json.is_number_unsigned() && json.template get<uint64_t>() > INT64_MAX;
  return is_big ? std::optional(json.dump()) : std::nullopt;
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

// Returns nothing if `text` is not a JSON object.
inline std::optional<OrderedJson> json_object_in(std::string_view text) {
  OrderedJson json;
  ignore_errors([&] { json = interpreting("", [&] { return parse_json<OrderedJson>(text); }); });
  return json.is_object() ? std::optional(json) : std::nullopt;
}

// An integer from `least` to `most`. (The library would turn 1.5 into 1 in silence.)
template <typename J>
int64_t json_int(const J& json, int64_t least = 0, int64_t most = INT64_MAX) {
  const bool fits = json.is_number_integer() && !big_integer_in(json);
  if (!fits || json.template get<int64_t>() < least || json.template get<int64_t>() > most) {
    fail(Fault::kDamaged, "expected a whole number from {} to {}", least, most);
  }
  return json.template get<int64_t>();
}

inline std::string json_string(std::string_view text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace shardkeep
