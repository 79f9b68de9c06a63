// libFuzzer targets for the parsers. SHARDKEEP_FUZZ names the one to run. Any input may be refused
// with an Error; anything else, such as a crash, another exception or a hang, is a fault.
#include <bit>
#include <cstdlib>
#include <filesystem>

#include "../cpp/fault_store.h"
#include "../cpp/small_megatron.h"
#include "base/json.h"
#include "catalog/attachments.h"
#include "encoding/zip/reader.h"
#include "encoding/zip/writer.h"
#include "engine/read.h"
#include "kernels/checksum.h"
#include "native/index_file.h"
#include "native/reader.h"
#include "open/formats.h"
#include "tools/convert.h"
#include "tools/literal.h"
#include "tools/suggest_guide.h"
#include "tools/survey.h"
#include "tools/verify.h"

namespace shardkeep::testing {
namespace {

using Folder = std::map<std::string, std::string>;  // Contents by name.

void put(Store& store, const std::string& path, std::string_view bytes) {
  make_folders(store, parent_of(path));
  write_text(store, path, bytes, Sync::kNo);
}

void convert_to(const char* format, const Checkpoint& checkpoint, const IoOptions& io) {
  const auto ignore = [](auto&&...) {};
  convert(
      {&checkpoint, std::make_shared<FaultStore>(), "/out", {}, Replace::kNo, io, ignore, ignore},
      format);
}

// Does with it all that the program can, unless its tensors are too large for that to be quick.
void exercise(const Checkpoint& checkpoint) {
  constexpr int kMostRanks = 64;
  if (checkpoint.world_size > kMostRanks) return;
  int64_t bytes = 0;
  for (const Listed& listed : list_items(checkpoint.catalog, checkpoint.world_size)) {
    if (listed.item.spec->kind == Kind::kTensor) cuts_of(listed);
    bytes += std::min(kGiB, listed.item.spec->bytes());
  }
  if (bytes > 256 * kKiB) return;
  const IoOptions io{1, 2 * kMiB, {}, {}};
  verify(checkpoint, io, {true, {}});
  const std::array formats{"torch", "dcp", "hf", "safetensors", "shardkeep"};
  convert_to(formats.at(checksum(checkpoint.identity) % formats.size()), checkpoint, io);
}

void open_folder(const Folder& folder, const std::string& path) {
  const auto store = std::make_shared<FaultStore>();
  for (const auto& [name, bytes] : folder) put(*store, "/in/" + name, bytes);
  exercise(open_checkpoint(store, path));
}

// With right CRCs, so that the fuzzer gets past them.
std::string archive_of(const Folder& members) {
  zip::Writer writer;
  for (const auto& [name, bytes] : members) writer.add_text(name, bytes);
  Chunk whole{0, 0, writer.finish_archive().size};
  const Sources sources;
  const std::vector<Listed> items;
  FaultStore store;
  write_chunk(*store.create("/file", whole.end, FileUse::kBulk), writer.output("", sources, items),
              whole, IoOptions::serial());
  return read_text(store, "/file");
}

std::string with_pickle(const std::string& archive, std::string_view pickle) {
  FaultStore store;
  put(store, "/file", archive);
  Folder members;
  for (const zip::Member& member :
       zip::read_members(*store.open("/file"), 0, std::ssize(archive))) {
    members[member.name] =
        member.name.ends_with("/data.pkl")
            ? std::string(pickle)
            : archive.substr(static_cast<size_t>(member.offset), static_cast<size_t>(member.size));
  }
  return archive_of(members);
}

// The checkpoints that seeds.py has written, by name.
const std::vector<Folder>& examples() {
  static const std::vector<Folder> kAll = [] {
    namespace fs = std::filesystem;
    std::map<fs::path, Folder> found;
    const char* root = std::getenv("SHARDKEEP_FUZZ_EXAMPLES");
    for (const auto& folder : fs::directory_iterator(root != nullptr ? root : ".")) {
      for (const auto& file : fs::directory_iterator(folder)) {
        found[folder][file.path().filename()] = read_text(*posix_store(), file.path());
      }
    }
    std::vector<Folder> all;
    all.reserve(found.size());
    for (auto& [path, folder] : found) all.push_back(std::move(folder));
    return all;
  }();
  return kAll;
}

void fuzz_pickle(std::string_view input) {
  Folder members = {{"a/data.pkl", std::string(input)}};
  for (const char* key : {"0", "1", "2", "3"})
    members[std::string("a/data/") + key] = std::string(256, *key);
  open_folder({{"file", archive_of(members)}}, "/in/file");
}

// Also the legacy form of torch.save. Its seeds have no CRCs.
void fuzz_file(std::string_view input) { open_folder({{"file", std::string(input)}}, "/in/file"); }

// What is written back must parse to the same, and strict JSON must mean what the library says.
void fuzz_json(std::string_view input) {
  python_literal(input, 60);
  const Json json = interpreting("", [&] { return parse_json(input); });
  const std::string text = dump_json(json);
  if (dump_json(parse_json(dump_json(parse_json<OrderedJson>(input), 2))) != text) std::abort();
  if (Json::accept(input) && Json::parse(input) != Json::parse(text)) std::abort();
}

// A manifest, a zero byte and an index.
void fuzz_manifest(std::string_view input) {
  const std::string body(input.substr(0, input.find('\0')));
  const std::string_view index = input.substr(std::min(input.size(), body.size() + 1));
  native::Manifest manifest = native::decode_manifest(
      fmt::format("{},\"checksum\":\"{:016x}\"}}\n", body, checksum(body)), "manifest");
  if (std::ssize(manifest.ranks) != manifest.world_size) return;
  manifest.ranks[0].index = native::TextRecord::of(index);
  const auto store = std::make_shared<FaultStore>();
  put(*store, native::FileName{native::Role::kIndex, 0, manifest.attempt}.in("/in"), index);
  exercise(native::open_with(store, "/in", std::move(manifest)));
}

// It is applied to Megatron's folders, both ways, and then cuts them anew.
void fuzz_guide(std::string_view input) {
  static const auto kStore = [] {
    auto store = std::make_shared<FaultStore>();
    write_small_megatron(store);
    return store;
  }();
  GuideOptions guide_options{GuideText{std::string(input), "the guide"}};
  guide_options.reverse = input.size() % 2 == 0 && input.find("rename") != std::string_view::npos;
  const Checkpoint checkpoint = open_checkpoint(kStore, "/shards", guide_options);
  suggest_guide(checkpoint);
  ignore_errors([&] { exercise(checkpoint); });
  write_as_megatron(checkpoint, std::make_shared<FaultStore>(), "/out",
                    1 + static_cast<int>(input.size() % 3), 2);
}

// The record of a model with three small weights, by which it is exported.
void fuzz_record(std::string_view input) {
  constexpr size_t kWeightBytes = 48;
  Json header;
  size_t end = 0;
  const auto add = [&](const char* name, const char* dtype, const Json& shape, size_t bytes) {
    header[name] = {{"dtype", dtype}, {"shape", shape}, {"data_offsets", {end, end + bytes}}};
    end += bytes;
  };
  for (const char* name : {"a", "b.0", "b.1"}) add(name, "F16", {2, 3, 4}, kWeightBytes);
  add("record", "U8", Json::array({input.size()}), input.size());
  const std::string text = dump_json(header);
  const auto size = std::bit_cast<std::array<char, 8>>(uint64_t{text.size()});
  const auto store = std::make_shared<FaultStore>();
  put(*store, "/in/model.safetensors",
      std::string(size.begin(), size.end()) + text + std::string(3 * kWeightBytes, 'x') +
          std::string(input));
  Checkpoint checkpoint = open_checkpoint(store, "/in");
  std::vector<Entry> entries = checkpoint.catalog.entries();
  std::ranges::find(entries, "model/record", &Entry::name)->name =
      attachment_name("model/", "record");
  take_attachments(entries);
  checkpoint.catalog = Catalog(std::move(entries));
  convert_to("hf", checkpoint, {1, 2 * kMiB, {}, {}});
}

// Two bytes choose an example and a file of it. The rest is that file, or the pickle in it.
void fuzz_folder(std::string_view input) {
  if (input.size() < 2) return;
  Folder folder = examples()[static_cast<unsigned char>(input[0]) % examples().size()];
  const size_t number = static_cast<unsigned char>(input[1]) % folder.size();
  auto& [name, bytes] = *std::next(folder.begin(), static_cast<ptrdiff_t>(number));
  bytes = name.ends_with(".pt") ? with_pickle(bytes, input.substr(2)) : input.substr(2);
  open_folder(folder, "/in");
}

}  // namespace
}  // namespace shardkeep::testing

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardkeep::testing;
  static const auto kTarget = [] {
    const std::map<std::string, void (*)(std::string_view)> targets = {
        {"pickle", fuzz_pickle},     {"zip", fuzz_file},     {"safetensors", fuzz_file},
        {"manifest", fuzz_manifest}, {"guide", fuzz_guide},  {"folder", fuzz_folder},
        {"json", fuzz_json},         {"record", fuzz_record}};
    const char* name = std::getenv("SHARDKEEP_FUZZ");
    return targets.at(name != nullptr ? name : "");
  }();
  shardkeep::ignore_errors([&] { kTarget({reinterpret_cast<const char*>(data), size}); });
  return 0;
}
