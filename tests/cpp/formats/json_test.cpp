// The JSON parser, on what Python's json module writes.
#include "base/json.h"

#include <cmath>

#include "../support.h"

namespace shardkeep::testing {
namespace {

std::string rewritten(std::string_view text) { return dump_json(parse_json<OrderedJson>(text)); }

bool is_refused(std::string_view text, JsonDialect dialect = JsonDialect::kPython) {
  return !ignore_errors([&] { interpreting("", [&] { return parse_json(text, dialect); }); });
}

TEST(Json, ReadsNanAndInfinitiesWhereverAValueMayStand) {
  const Json json = parse_json(R"([null, NaN, {"a": [null, -Infinity], "b": Infinity}, null])");
  EXPECT_TRUE(json[0].is_null() && json[2]["a"][0].is_null() && json[3].is_null());
  EXPECT_TRUE(std::isnan(json[1].get<double>()));
  EXPECT_EQ(json[2]["a"][1].get<double>(), -INFINITY);
  EXPECT_EQ(json[2]["b"].get<double>(), INFINITY);
  EXPECT_EQ(parse_json(" Infinity\n").get<double>(), INFINITY);
}

TEST(Json, LeavesThoseWordsAloneInStringsAndKeys) {
  const std::string text =
      R"({"NaN":"-Infinity","a\"NaN":"null \\","null":NaN,"z":"\\\" Infinity","b":-Infinity})";
  EXPECT_EQ(rewritten(text), text);
  EXPECT_EQ(parse_json(text)["NaN"], "-Infinity");
}

TEST(Json, KeepsIntegersOfAnySize) {
  const std::string text =
      "[9223372036854775807,9223372036854775808,18446744073709551616,-9223372036854775808,"
      "-9223372036854775809,1000000000000000019884624838656,1e+30]";
  EXPECT_EQ(rewritten(text), text);
  const Json json = parse_json(text);
  EXPECT_EQ(json_int(json[0]), INT64_MAX);
  for (const size_t big : {1U, 2U, 4U})
    EXPECT_NE(error_of([&] { json_int(json[big], INT64_MIN); }), "");
  EXPECT_EQ(decimal_to_hex("-1180591620717411303425"), "-0x400000000000000001");
  EXPECT_EQ(hex_to_decimal("-0x400000000000000001"), "-1180591620717411303425");
  EXPECT_EQ(decimal_to_hex("0"), "0x0");
}

TEST(Json, SkipsAByteOrderMarkKeepsTheOrderAndTakesTheLaterOfTwoKeys) {
  EXPECT_EQ(rewritten("\xef\xbb\xbf{\"b\": 1, \"a\": NaN, \"b\": [2]}\r\n"),
            R"({"b":[2],"a":NaN})");
}

TEST(Json, IndentsAsPythonDoes) {
  EXPECT_EQ(dump_json(parse_json(R"({"a":[1.0,{}],"é":[]})"), 2),
            "{\n  \"a\": [\n    1.0,\n    {}\n  ],\n  \"\\u00e9\": []\n}");
}

TEST(Json, RefusesWhatPythonRefuses) {
  for (const char* text : {"", "nan", "-NaN", "+Infinity", "NaN1", "[NaN NaN]", "{NaN: 1}",
                           "[Infinit]", "[NaN,]", "[NaN", "\"NaN\\"}) {
    EXPECT_TRUE(is_refused(text)) << text;
  }
  EXPECT_TRUE(is_refused("[NaN]", JsonDialect::kStrict));
  EXPECT_FALSE(is_refused(std::string(1000, '[') + std::string(1000, ']')));
  EXPECT_TRUE(is_refused(std::string(1001, '[') + std::string(1001, ']')));
}

}  // namespace
}  // namespace shardkeep::testing
