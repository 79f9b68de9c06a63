// Opens one safetensors file.
#include <unordered_map>

#include "base/json.h"
#include "catalog/spec_json.h"
#include "formats/safetensors/file.h"
#include "formats/tree/naming.h"
#include "tensor/items.h"

namespace shardkeep::safetensors {
namespace {

// Reads what `write` wrote down beside the tensors.
class ExportReader {
 public:
  explicit ExportReader(const Header& header) {
    for (const Header::Tensor& tensor : header.tensors) tensors_[tensor.key] = &tensor;
  }

  Entry entry(const Json& json) const {
    Entry entry;
    entry.name = json.at("name");
    if (!json.contains("ranks")) {
      entry.item = item(entry.name, json);
      if (entry.spec().scope != Scope::kShared) fail(Fault::kDamaged, "an entry has no ranks");
      return entry;
    }
    std::map<int, Item> items;
    for (const Json& own : json.at("ranks")) {
      const auto rank = static_cast<int>(json_int(own.at("rank"), 0, INT32_MAX));
      items[rank] = item(name_on_rank(entry.name, rank), own);
    }
    if (items.empty()) fail(Fault::kDamaged, "an entry has no ranks");
    entry.item = items.begin()->second;
    entry.of_rank = [items = std::move(items)](int rank) {
      const auto found = items.find(rank);
      return found == items.end() ? std::nullopt : std::optional(found->second);
    };
    return entry;
  }

 private:
  Item item(const std::string& key, const Json& json) const {
    const Spec spec = spec_from_json(json);
    if (spec.kind != Kind::kTensor) return plain_item(spec, json.value("json", "null"));
    const auto found = tensors_.find(key);
    if (found == tensors_.end() ||
        volume(found->second->shape) * size_of(found->second->dtype) != spec.bytes()) {
      fail(Fault::kDamaged, "the tensor {} is not as its metadata says", quote(key));
    }
    return tensor_item(spec, 0, found->second->offset,
                       dense_strides(spec.shape, size_of(spec.dtype)));
  }

  std::unordered_map<std::string_view, const Header::Tensor*> tensors_;
};

}  // namespace

Header header_of(const SourceFile& part) {
  std::optional<Header> header = read_header(*part.open(), part.path());
  if (!header) {
    fail(Fault::kDamaged, "{} ({}) does not start as a safetensors file does", quote(part.path()),
         part.source.role);
  }
  return std::move(*header);
}

std::map<std::string, Dims> chunk_offsets(const SourceFile& part, const Header& header) {
  std::map<std::string, Dims> offsets;
  const auto text = header.metadata.find(kChunksKey);
  if (text == header.metadata.end()) return offsets;
  interpreting(part.path(), [&] {
    const Json chunks = parse_json(text->second);
    for (const auto& [key, chunk] : chunks.items()) {
      offsets[key] = dims_from_json(chunk.at("saved_offsets"));
    }
  });
  return offsets;
}

tree::Node weights_of(const SourceFile& part, const Header& header) {
  for (const auto& [key, offset] : chunk_offsets(part, header)) {
    if (offset == Dims::filled(offset.size(), 0)) continue;
    fail(Fault::kDamaged,
         "{} has only one rank's chunk of {}, and the other ranks' files are not beside it under "
         "their own names",
         quote(part.path()), quote(key));
  }
  tree::Node weights;
  std::unordered_map<std::string_view, Item> items;
  for (const Header::Tensor& tensor : header.tensors) {
    items[tensor.key] =
        tensor_item(tensor_spec(tensor.dtype, tensor.shape, tensor.type), part.number,
                    tensor.offset, dense_strides(tensor.shape, size_of(tensor.dtype)));
    weights.add({tensor.key}, tree::Node::tensor(items[tensor.key]));
  }
  // As safetensors' own save_model notes the names that it leaves out.
  for (const auto& [alias, owner] : header.metadata) {
    if (alias == "format" || items.contains(alias) || !items.contains(owner)) continue;
    weights.add({alias}, tree::Node::tensor(items[owner]));
  }
  return weights;
}

std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status) {
  if (status.is_folder) return std::nullopt;
  const auto file = store->open(path);
  std::optional<Header> header = read_header(*file, path);
  if (!header) return std::nullopt;
  const std::string role = header->metadata[kRoleKey];
  if (role == kPiecesRole) {
    fail(Fault::kInvalid,
         "{} holds one rank's pieces of a Shardkeep checkpoint, and cannot be read alone. Give "
         "the step's folder, with its manifest.json",
         quote(path));
  }
  CheckpointBuilder builder(store, "safetensors", path);
  const SourceFile part = builder.add_file(path, "the checkpoint");
  if (role != kExportRole) {
    tree::add_state(builder, tree::under("model", weights_of(part, *header)));
    builder.checkpoint().drops_ties = true;
    return std::move(builder).finish();
  }
  Checkpoint checkpoint = std::move(builder).finish();
  checkpoint.catalog = interpreting(path, [&] {
    const Json notes = parse_json(header->metadata["catalog"]);
    if (!notes.at("step").is_null()) checkpoint.step = json_int(notes.at("step"));
    checkpoint.world_size = static_cast<int>(json_int(notes.at("world_size"), 1, kMostRanks));
    const ExportReader reader(*header);
    std::vector<Entry> entries;
    for (const Json& entry : notes.at("entries")) entries.push_back(reader.entry(entry));
    return Catalog(std::move(entries));
  });
  return checkpoint;
}

}  // namespace shardkeep::safetensors
