// Writes a checkpoint as one safetensors file.
#include <numeric>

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

Image image_of(const std::vector<Listed>& tensors, const Conversion& conversion) {
  HeaderWriter header(
      {{"format", "pt"}, {kRoleKey, kExportRole}, {"catalog", catalog_notes(conversion)}});
  Image image;
  for (uint32_t id = 0; id < tensors.size(); ++id) {
    const Listed& tensor = tensors[id];
    if (tensor.name == kMetadataKey) {
      fail(Fault::kInvalid, "safetensors cannot hold a tensor named {}", quote(tensor.name));
    }
    const Spec& spec = *tensor.item.spec;
    const DType dtype = conversion.dtype_of(spec);
    image.boxes.push_back(
        {id, Box::whole(spec.shape), dtype, header.add(tensor.name, dtype, spec.shape)});
  }
  image.header = header.finish();
  return image;
}

}  // namespace

void convert(const Conversion& conversion) {
  check_file_destination(conversion);
  std::vector<Listed> tensors =
      list_items(conversion.source->catalog, conversion.source->world_size);
  std::erase_if(tensors, [](const Listed& t) { return t.item.spec->kind != Kind::kTensor; });
  std::ranges::stable_sort(
      tensors, {}, [&](const Listed& t) { return -size_of(conversion.dtype_of(*t.item.spec)); });
  Image image = image_of(tensors, conversion);
  write_whole_file(conversion,
                   stored_file("", std::move(image), conversion.sources(), std::move(tensors)));
}

}  // namespace shardkeep::safetensors
