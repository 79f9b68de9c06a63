// Names, and metadata that passes its checksum but is wrong.
#include "encoding/safetensors_header.h"
#include "kernels/checksum.h"
#include "native/index_file.h"
#include "native/manifest.h"
#include "open/formats.h"
#include "support.h"

namespace shardkeep::testing {
namespace {

using native::FileName;
using native::Role;

TEST(Names, OnlyOurOwnSpellingIsOurs) {
  const native::Attempt attempt{0xabc, 12};
  for (const FileName& name :
       {FileName{Role::kData, 123456, attempt, 2}, FileName{Role::kMeta, 3, attempt},
        FileName{Role::kIndex, 0, attempt}, FileName{Role::kVoid, 1, attempt}}) {
    EXPECT_EQ(FileName::parse(name.text()).value_or(FileName{}).text(), name.text());
    for (const std::string& other :
         {name.text() + ".bak", "../" + name.text(), "copy of " + name.text()}) {
      EXPECT_FALSE(FileName::parse(other)) << other;
    }
  }
  for (const char* other :
       {"", ".", "model.safetensors", "rank-00000.notes.json", "manifest.json"}) {
    EXPECT_FALSE(FileName::parse(other)) << other;
  }
  EXPECT_EQ(native::parse_step_folder_name("step-000001200"), 1200);
  EXPECT_EQ(native::parse_step_folder_name("step-12345678901"), 12345678901);
  for (const char* other :
       {"step-1200", "step-000001200.old", "step-", "step--00000001", "epoch-000000001"}) {
    EXPECT_FALSE(native::parse_step_folder_name(other)) << other;
  }
}

std::string replaced(std::string text, std::string_view old, std::string_view with) {
  const size_t at = text.find(old);
  EXPECT_NE(at, std::string::npos) << old;
  return text.replace(at, old.size(), with);
}

TEST(Manifest, RefusesForeignNamesAndNewerVersions) {
  const std::string good =
      native::encode_manifest({{0xabc, 0}, 5, 1, {{0, {{0, 5000, 4096, 1}}, {}, {}}}});
  const auto decode = [&](std::string_view old, std::string_view with) {
    const std::string body = replaced(good.substr(0, good.rfind(",\"checksum")), old, with);
    return error_of([&] {
      native::decode_manifest(fmt::format("{},\"checksum\":\"{:016x}\"}}\n", body, checksum(body)),
                              "m");
    });
  };
  EXPECT_EQ(decode("\"step\":5", "\"step\":6"), "");
  EXPECT_THAT(decode("\"rank-00000", "\"../rank-00000"), HasSubstr("not the name of a file"));
  EXPECT_THAT(decode("\"index.", "\"/etc/index."), HasSubstr("not the name of a file"));
  EXPECT_THAT(decode("\"version\":1", "\"version\":3"), HasSubstr("upgrade"));
  EXPECT_THAT(decode("\"step\":5", "\"step\":5.5"), HasSubstr("damaged"));
}

TEST(Index, RefusesWhatWouldLeadAReaderAstray) {
  const std::string good = R"({"names":["w","alias"],"ties":[[1,0]],"families":[{"kind":"tensor",
    "dtype":"int32","shape":[4,6],"file":0,"members":[0],"runs":[
    {"offset":[0,0],"shape":[2,6],"rank":0,"count":2,"rank_step":1,"along":0}]}]})";
  const auto decode = [&](std::string_view old, std::string_view with) {
    return error_of([&] { native::decode_index(replaced(good, old, with), 2, "index"); });
  };
  EXPECT_EQ(decode("int32", "int64"), "");
  EXPECT_THAT(decode("[4,6]", "[5,6]"), HasSubstr("gap"));
  EXPECT_THAT(decode("[4,6]", "[3,6]"), HasSubstr("outside"));
  EXPECT_THAT(decode("[4,6]", "[4611686018427387904,6]"), HasSubstr("63 bits"));
  EXPECT_THAT(decode(",\"along\":0", ""), HasSubstr("overlap"));
  EXPECT_THAT(decode("\"rank_step\":1", "\"rank_step\":2"), HasSubstr("rank that is not there"));
  EXPECT_THAT(decode("\"members\":[0]", "\"members\":[0,0]"), HasSubstr("twice"));
  EXPECT_THAT(decode("[[1,0]]", "[[1,1]]"), HasSubstr("leads nowhere"));
  EXPECT_THAT(decode("[[1,0]]", "[]"), HasSubstr("exactly once"));
  EXPECT_THAT(decode("[[1,0]]", std::string(5000, '[')), HasSubstr("too deeply"));

  // Whatever is changed, it is read or refused, and the sanitizers stay quiet.
  Random random(10);
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string text = good;
    text[random.below(text.size())] = std::string_view("0123456789-[]{},\"e.")[random.below(19)];
    refused +=
        ignore_errors([&] { native::Offsets{native::decode_index(text, 2, "index")}; }) ? 0 : 1;
  }
  EXPECT_GT(refused, 2000);
}

}  // namespace
}  // namespace shardkeep::testing
