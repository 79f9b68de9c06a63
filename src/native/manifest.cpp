#include "native/manifest.h"

#include <charconv>

#include "catalog/spec_json.h"
#include "engine/source.h"
#include "kernels/checksum.h"

namespace shardkeep::native {
namespace {

std::string ending_for(std::string_view body) {
  return fmt::format(",\"checksum\":\"{:016x}\"}}\n", checksum(body));
}

uint64_t parse_digest(const Json& json) {
  const auto& text = json.get_ref<const std::string&>();
  uint64_t digest = 0;
  const char* end = text.data() + text.size();
  if (text.size() != 16 || std::from_chars(text.data(), end, digest, 16).ptr != end) {
    fail(Fault::kDamaged, "{} is not a digest", quote(text));
  }
  return digest;
}

std::string encode_file(const FileName& name, int64_t size, uint64_t digest) {
  return fmt::format(R"({{"name":"{}","size":{},"digest":"{:016x}")", name.text(), size, digest);
}

std::string encode_rank(const RankRecord& record, const Attempt& attempt) {
  std::string text = fmt::format(R"({{"rank":{},)", record.rank);
  if (!record.host.empty()) text += R"("host":)" + json_string(record.host) + ",";
  text += R"("data":[)";
  for (const DataRecord& file : record.data) {
    text += fmt::format(
        R"({}{},"header_size":{}{}}})", &file == record.data.data() ? "" : ",",
        encode_file({Role::kData, record.rank, attempt, file.number}, file.size, file.digest),
        file.header_size, file.linked ? R"(,"linked":true)" : "");
  }
  text += R"(],"meta":)" + encode_file({Role::kMeta, record.rank, attempt},
                                       record.values_offset() + record.values.size,
                                       record.values.digest);
  if (record.rank == 0) {
    text += R"(},"index":)" +
            encode_file({Role::kIndex, 0, attempt}, record.index.size, record.index.digest);
  }
  return text + "}}";
}

// A name must be the one that Shardkeep would give, so none can lead out of the folder.
int number_in_name(const Json& file, Role role, int rank, const Attempt& attempt) {
  const auto& text = file.at("name").get_ref<const std::string&>();
  const auto name = FileName::parse(text);
  if (!name || name->role != role || name->rank != rank || name->attempt != attempt) {
    fail(Fault::kDamaged, "{} is not the name of a file of rank {}", quote(text), rank);
  }
  return name->number;
}

RankRecord decode_rank(const Json& json, const Manifest& manifest) {
  constexpr int64_t kLargestFile = int64_t{1} << 56U;
  RankRecord record;
  const int least = manifest.ranks.empty() ? 0 : manifest.ranks.back().rank + 1;
  record.rank = static_cast<int>(json_int(json.at("rank"), least, manifest.world_size - 1));
  record.host = json.value("host", "");
  for (const Json& file : json.at("data")) {
    const int number = number_in_name(file, Role::kData, record.rank, manifest.attempt);
    if (!record.data.empty() && number <= record.data.back().number) {
      fail(Fault::kDamaged, "the files of rank {} are out of order", record.rank);
    }
    const int64_t size = json_int(file.at("size"), 1, kLargestFile);
    const int64_t header_size = json_int(file.at("header_size"), 0, size);
    if (header_size % kIoAlignment != 0) fail(Fault::kDamaged, "a header's size is not aligned");
    record.data.push_back(
        {number, size, header_size, parse_digest(file.at("digest")), file.value("linked", false)});
  }
  const auto text_record = [&](const char* key, Role role, int64_t offset) {
    const Json& file = json.at(key);
    number_in_name(file, role, record.rank, manifest.attempt);
    return TextRecord{json_int(file.at("size"), offset) - offset, parse_digest(file.at("digest"))};
  };
  record.values = text_record("meta", Role::kMeta, record.values_offset());
  if (record.rank == 0) record.index = text_record("index", Role::kIndex, 0);
  return record;
}

// Shardkeep gives each rank a line. Taken out and parsed one by one, these need no tree of the
// whole manifest. What is laid out otherwise stays in the text that is returned.
std::string take_rank_lines(std::string_view text, std::vector<std::string_view>& lines) {
  constexpr std::string_view kStart = ",\"ranks\":[\n";
  const size_t begin = text.find('\n') + 1;
  const size_t end = text.rfind("\n]");
  if (!text.substr(0, begin).ends_with(kStart) || end == std::string_view::npos || end < begin)
    return std::string(text);
  for (size_t at = begin; at <= end;) {
    const size_t next = text.find('\n', at);
    const std::string_view line = text.substr(at, next - at);
    if (!line.starts_with(R"({"rank":)") || !line.ends_with(next == end ? "}}" : "}},")) {
      lines.clear();
      return std::string(text);
    }
    lines.push_back(line.substr(0, line.rfind('}') + 1));
    at = next + 1;
  }
  return std::string(text.substr(0, begin)).append(text.substr(end));
}

}  // namespace

TextRecord TextRecord::of(std::string_view text) { return {std::ssize(text), checksum(text)}; }

int64_t RankRecord::values_offset() const {
  int64_t blocks = 0;
  for (const DataRecord& file : data) blocks = checked_add(blocks, ceil_div(file.size, kBlockSize));
  return checked_mul(blocks, sizeof(uint64_t));
}

std::string encode_manifest(const Manifest& manifest) {
  std::string body =
      fmt::format(R"({},"version":{},"step":{},"attempt":"{}","world_size":{},)", kManifestStart,
                  manifest.ranks.empty() ? 1 : manifest.ranks[0].version,
                  manifest.step ? std::to_string(*manifest.step) : "null", manifest.attempt.text(),
                  manifest.world_size);
  if (manifest.rescued) body += R"("rescued":true,)";
  if (!manifest.metrics.empty()) body += R"("metrics":)" + Json(manifest.metrics).dump() + ",";
  if (!manifest.guide.empty()) body += R"("guide":)" + json_string(manifest.guide) + ",";
  if (!manifest.non_finite.empty())
    body += R"("non_finite":)" + json_string(manifest.non_finite) + ",";
  if (!manifest.keys.empty()) body += R"("keys":)" + Json(manifest.keys).dump() + ",";
  body += "\"ranks\":[";
  for (const RankRecord& record : manifest.ranks) {
    body +=
        (&record == manifest.ranks.data() ? "\n" : ",\n") + encode_rank(record, manifest.attempt);
  }
  body += "\n]";
  return body + ending_for(body);
}

Manifest decode_manifest(std::string_view text, const std::string& path) {
  const size_t ending = ending_for("").size();
  if (text.size() < ending || !text.ends_with(ending_for(text.substr(0, text.size() - ending)))) {
    fail(Fault::kDamaged, "{} is damaged: it fails its checksum{}", quote(path),
         text.ends_with("\r\n") ? "; its line ends were changed, so copy it as a binary file" : "");
  }
  std::vector<std::string_view> lines;
  const Json json = interpreting(
      path, [&] { return parse_json(take_rank_lines(text, lines), JsonDialect::kStrict); });
  const int64_t version = interpreting(path, [&] { return json_int(json.at("version"), 1); });
  if (version > kFormatVersion) {
    fail(Fault::kInvalid,
         "{} has format version {}, and this Shardkeep reads only up to {}; upgrade it",
         quote(path), version, kFormatVersion);
  }
  return interpreting(path, [&] {
    const auto attempt = Attempt::parse(json.at("attempt").get<std::string>());
    if (!attempt) fail(Fault::kDamaged, "it names no attempt");
    Manifest manifest;
    manifest.attempt = *attempt;
    if (!json.at("step").is_null()) manifest.step = json_int(json.at("step"));
    manifest.world_size = static_cast<int>(json_int(json.at("world_size"), 1, kMostRanks));
    for (const Json& rank : json.at("ranks")) manifest.ranks.push_back(decode_rank(rank, manifest));
    for (const std::string_view line : lines)
      manifest.ranks.push_back(decode_rank(parse_json(line), manifest));
    if (!manifest.ranks.empty()) manifest.ranks[0].version = static_cast<int>(version);
    manifest.metrics = json.value("metrics", Metrics());
    manifest.rescued = json.value("rescued", false);
    manifest.guide = json.value("guide", "");
    manifest.non_finite = json.value("non_finite", "");
    manifest.keys = json.value("keys", Keys());
    return manifest;
  });
}

}  // namespace shardkeep::native
