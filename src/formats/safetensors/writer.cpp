// Writes a checkpoint as one safetensors file.

#include "base/json.h"
#include "catalog/spec_json.h"
#include "encoding/safetensors_header.h"
#include "export/atomic_output.h"
#include "formats/safetensors/file.h"

namespace shardkeep::safetensors {
namespace {

Json item_notes(const Item& item, Scope scope, const Conversion& conversion) {
  Spec spec = conversion.spec_of(*item.spec);
  spec.scope = scope;
  Json notes = spec_to_json(spec);
  if (spec.kind == Kind::kValue) notes["json"] = item.json();
  return notes;
}

// All that the tensors alone do not say: their order and types, the values, the step.
std::string catalog_notes(const Conversion& conversion) {
  const Checkpoint& source = *conversion.source;
  Json entries = Json::array();
  for (const Entry& entry : source.catalog.entries()) {
    Json notes;
    // A value that differs among ranks (their random state) fits in the notes for all of them.
    const Scope scope = entry.spec().scope;
    if (scope == Scope::kPerRank ||
        (scope == Scope::kBuffer && entry.spec().kind == Kind::kValue)) {
      for (int rank = 0; rank < source.world_size; ++rank) {
        if (const auto item = entry.of_rank(rank)) {
          notes["ranks"].emplace_back(item_notes(*item, scope, conversion))["rank"] = rank;
        }
      }
    } else {
      notes = item_notes(entry.item, Scope::kShared, conversion);
    }
    notes["name"] = entry.name;
    entries.push_back(std::move(notes));
  }
  conversion.warn_of_buffers(source.catalog.entries());
  return Json{{"step", source.step ? Json(*source.step) : Json()},
              {"world_size", source.world_size},
              {"entries", std::move(entries)}}
      .dump();
}

}  // namespace

Output file_of(std::string name, std::vector<TensorToWrite> tensors, const Metadata& metadata,
               std::shared_ptr<const Sources> sources) {
  std::ranges::stable_sort(tensors, {}, [](const TensorToWrite& t) { return -size_of(t.dtype); });
  HeaderWriter header(metadata);
  Image image;
  std::vector<Listed> items;
  for (auto& [tensor, dtype, tag] : tensors) {
    if (tensor.name == kMetadataKey)
      fail(Fault::kInvalid, "safetensors cannot hold a tensor named {}", quote(tensor.name));
    const Dims& shape = tensor.item.spec->shape;
    image.boxes.push_back({static_cast<uint32_t>(items.size()), Box::whole(shape), dtype,
                           header.add(tensor.name, tag, shape, tensor.item.spec->type)});
    items.push_back(std::move(tensor));
  }
  image.header = header.finish();
  return stored_file(std::move(name), std::move(image), std::move(sources), std::move(items));
}

void write(const Conversion& conversion) {
  check_file_destination(conversion);
  std::vector<TensorToWrite> tensors;
  for (const Listed& listed :
       list_items(conversion.source->catalog, conversion.source->world_size)) {
    const Spec& spec = *listed.item.spec;
    if (spec.kind == Kind::kTensor) tensors.push_back({listed, conversion.dtype_of(spec)});
  }
  const Metadata metadata = {
      {"format", "pt"}, {kRoleKey, kExportRole}, {"catalog", catalog_notes(conversion)}};
  write_whole_file(conversion, file_of("", std::move(tensors), metadata, conversion.sources()));
}

}  // namespace shardkeep::safetensors
