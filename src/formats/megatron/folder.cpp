#include "formats/megatron/folder.h"

#include "base/json.h"
#include "formats/common/file_names.h"
#include "formats/dcp/folder.h"
#include "formats/hf/config.h"

namespace shardkeep::megatron {
namespace {

bool is_rank_folder(const std::string& name) { return rank_folder_numbers(name).has_value(); }

// The result is empty unless Megatron-Core has finished a save here.
std::string backend_in(Store& store, const std::string& folder) {
  const std::string path = join_path(folder, "metadata.json");
  const auto status = store.status(path);
  std::string backend;
  if (!status || status->is_folder || status->size > 4 * kKiB) return backend;
  passes([&] {
    const std::string text = read_small_file(store, path);
    backend = interpreting(path, [&] { return parse_json(text).value("sharded_backend", ""); });
  });
  return backend;
}

std::optional<Checkpoint> open_iteration(const std::shared_ptr<Store>& store,
                                         const std::string& folder) {
  const std::vector<std::string> names = store->list(folder);
  if (std::ranges::any_of(names, is_rank_folder)) return open_ranks(store, folder);
  const std::string backend = backend_in(*store, folder);
  if (backend == "torch_dist") return open_distributed(store, folder);
  if (!backend.empty()) {
    fail(Fault::kInvalid, "{} is in Megatron's format {}, which is not supported", quote(folder),
         quote(backend));
  }
  const auto is_data = [](const std::string& name) { return name.ends_with(dcp::kDataSuffix); };
  if (std::ranges::count(names, "common.pt") > 0 && std::ranges::any_of(names, is_data)) {
    fail(Fault::kDamaged,
         "in {}, metadata.json is missing or damaged: Megatron's save did not finish",
         quote(folder));
  }
  return std::nullopt;
}

}  // namespace

std::string iteration_folder(std::optional<int64_t> step) {
  return step ? fmt::format("iter_{:07}", *step) : "release";
}

std::string rank_folder(const Coordinates& place) {
  std::string name = fmt::format("mp_rank_{:02}", place.tp.rank);
  for (const Coordinates::Axis& axis : {place.pp, place.ep}) {
    if (axis.size > 1) name += fmt::format("_{:03}", axis.rank);
  }
  return name;
}

std::optional<std::vector<int64_t>> rank_folder_numbers(const std::string& name) {
  for (const char* pattern : {"mp_rank_#", "mp_rank_#_#", "mp_rank_#_#_#"}) {
    if (auto numbers = numbers_in(name, pattern)) return numbers;
  }
  return std::nullopt;
}

std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status) {
  const std::string name = file_name_of(path);
  const std::string folder = status.is_folder ? path : parent_of(path);
  if (const std::string real = store->canonical(folder); is_rank_folder(file_name_of(real)))
    return open_iteration(
        store, is_rank_folder(file_name_of(folder)) ? parent_of(folder) : parent_of(real));
  if (status.is_folder || name == "common.pt" || name == "metadata.json" ||
      dcp::is_metadata_name(name) || name.ends_with(dcp::kDataSuffix)) {
    if (auto checkpoint = open_iteration(store, folder)) return checkpoint;
  }
  const std::string pointer = join_path(folder, kLatestName);
  if ((!status.is_folder && name != kLatestName) || !store->status(pointer)) return std::nullopt;
  const std::string text = trimmed(read_small_file(*store, pointer));
  if (text != "release" && !parse_digits(text))
    fail(Fault::kDamaged, "{} has {}, and no iteration", quote(pointer), quote(shorten(text, 40)));
  const std::string named = join_path(folder, iteration_folder(parse_digits(text)));
  if (!store->status(named)) {
    fail(Fault::kDamaged,
         "{} names {}, which is missing. Give the folder of an iteration that is there",
         quote(pointer), quote(file_name_of(named)));
  }
  if (auto checkpoint = open_iteration(store, named)) return checkpoint;
  if (auto plain = open_dcp(store, named, {true})) return plain;
  fail(Fault::kDamaged, "{} holds no checkpoint: its files are missing", quote(named));
}

Sizes sizes_of(const tree::Node& state) {
  Sizes sizes;
  if (const tree::Node* arguments = state.find("args")) {
    for (const auto& [key, node] : arguments->members) {
      if (const auto number = node.integer()) sizes[key.text] = *number;
      if (node.text == "true" || node.text == "false")
        sizes[key.text] = node.text == "true" ? 1 : 0;
    }
  }
  forget_megatrons_vocabulary(sizes);
  if (const tree::Node* version = state.find("checkpoint_version")) {
    if (const auto whole = parse_digits(version->text.substr(0, version->text.find('.'))))
      sizes["checkpoint_version"] = *whole;
  }
  return sizes;
}

void take_whole_model(Checkpoint& checkpoint, const tree::Node& state) {
  checkpoint.own_guide = builtin_guide("megatron");
  checkpoint.sizes = sizes_of(state);
  checkpoint.sizes.erase("expert_tensor_parallel_size");
}

std::optional<int64_t> step_of(const Checkpoint& source) {
  return source.step > 0 ? source.step : std::nullopt;
}

void publish(const Conversion& conversion, FolderOutput& output) {
  const Checkpoint& source = *conversion.source;
  for (const auto& [name, text] :
       hf::Config(*conversion.store, source, conversion.config).files(conversion.dtype))
    output.add(name, text);
  const auto step = step_of(source);
  output.add(kLatestName, step ? std::to_string(*step) : "release");
  output.publish([](const std::string& name) { return name == kLatestName; },
                 [](const std::string&) { return false; });
}

}  // namespace shardkeep::megatron
