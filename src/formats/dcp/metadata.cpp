#include "formats/dcp/metadata.h"

#include "catalog/limits.h"
#include "formats/torch/archive.h"
#include "tensor/items.h"

namespace shardkeep::dcp {

using pickle::Object;

class MetadataReader {
 public:
  MetadataReader(Metadata& metadata, const Object& root) : metadata_(metadata) {
    if (!root.class_name().ends_with(".Metadata")) {
      fail(Fault::kDamaged, "it is not the metadata of torch.distributed.checkpoint");
    }
    root["planner_data"].for_each_member(
        [&](const Object& key, const Object& path) { paths_[key.string()] = &path; });
    root.at("storage_data").for_each_member([&](const Object& index, const Object& place) {
      const Object& offset = index["offset"];
      places_[{index.at("fqn").string(), offset.is_none() ? Dims() : torch::dims_of(offset)}] =
          &place;
    });
    root.at("state_dict_metadata").for_each_member([&](const Object& key, const Object& entry) {
      add(key.string(), entry);
    });
  }

 private:
  static Spec spec_of(std::string_view key, const Object& entry) {
    const Object& properties = entry.at("properties");
    const Object& state = properties.part(Object::kState);
    const Object& dtype = state.is_sequence() ? state.element(0) : properties["dtype"];
    const auto known = torch::dtype_of(dtype);
    if (!known) {
      fail(Fault::kInvalid, "{} has the dtype {}, which is not supported", quote(key),
           quote(dtype.text));
    }
    return tensor_spec(*known, torch::dims_of(entry.at("size")), "torch");
  }

  std::vector<tree::Key> path_of(std::string_view key) const {
    const auto found = paths_.find(key);
    if (found == paths_.end() || found->second->elements().empty()) return {{std::string(key)}};
    if (std::ssize(found->second->elements()) > kDeepestNesting) {
      fail(Fault::kDamaged, "it is nested deeper than the limit of {}", kDeepestNesting);
    }
    std::vector<tree::Key> path;
    for (const Object* part : found->second->elements()) {
      path.push_back(part->type == pickle::Type::kInt ? tree::Key::number(part->integer())
                                                      : tree::Key{std::string(part->string())});
    }
    return path;
  }

  // Returns nothing if another rank's metadata has it.
  std::optional<Place> place_of(std::string_view key, const Dims& offset) {
    const auto found = places_.find({key, offset});
    if (found == places_.end()) return std::nullopt;
    const Object& place = *found->second;
    if (const Object& transforms = place["transform_descriptors"];
        !transforms.is_none() && !transforms.elements().empty()) {
      fail(Fault::kInvalid,
           "its data is compressed or otherwise transformed ({}), which is not supported",
           quote(transforms.element(0).text));
    }
    const std::string file(place.at("relative_path").string());
    const auto [number, added] =
        metadata_.file_numbers_.try_emplace(file, static_cast<uint32_t>(metadata_.files.size()));
    if (added) metadata_.files.push_back({file, 0});
    const Place located{number->second, place.at("offset").integer(), place.at("length").integer()};
    int64_t& size = metadata_.files[located.file].size;
    size = std::max(size, checked_add(located.offset, located.length));
    return located;
  }

  void add(std::string_view key, const Object& entry) {
    const bool is_tensor = entry.class_name().ends_with(".TensorStorageMetadata");
    const auto spec = is_tensor ? std::optional(spec_of(key, entry)) : std::nullopt;
    const auto [number, added] =
        metadata_.leaf_numbers_.try_emplace(std::string(key), metadata_.leaves.size());
    if (added) metadata_.leaves.push_back({std::string(key), path_of(key), spec, {}});
    Leaf& leaf = metadata_.leaves[number->second];
    if (leaf.tensor != spec)
      fail(Fault::kDamaged, "the ranks do not agree on what {} is", quote(key));
    if (!is_tensor) {
      if (const auto place = place_of(key, {})) leaf.chunks.emplace(Box(), *place);
      return;
    }
    for (const Object* chunk : entry.at("chunks").elements()) {
      const Box box{torch::dims_of(chunk->at("offsets")), torch::dims_of(chunk->at("sizes"))};
      check_shape(box.shape);
      const auto place = place_of(key, box.offset);
      if (place && box.volume() > 0) leaf.chunks.emplace(box, *place);
    }
  }

  Metadata& metadata_;
  std::unordered_map<std::string_view, const Object*> paths_;
  std::map<std::pair<std::string_view, Dims>, const Object*> places_;
};

void Metadata::read(const SourceFile& part) {
  const auto file = part.open();
  reading(part.path(), [&] {
    const pickle::Document document(file, 0, file->size());
    const MetadataReader reader(*this, document.root());
    if (const Object* notes = document.root().find(kProvenanceAttribute)) {
      if (notes->size > kLargestJsonFile)
        fail(Fault::kDamaged, "Shardkeep's notes in it are larger than the limit of 100 MB");
      provenance = document.payload(*notes);
    }
  });
}

}  // namespace shardkeep::dcp
