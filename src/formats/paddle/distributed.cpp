// Opens what paddle.distributed.save_state_dict writes.
#include <set>

#include "catalog/limits.h"
#include "formats/common/file_names.h"
#include "formats/dcp/chunks.h"
#include "formats/paddle/files.h"
#include "formats/paddle/folder.h"
#include "formats/paddle/nested.h"
#include "formats/paddle/static_names.h"
#include "formats/torch/archive.h"
#include "tensor/items.h"
#include "tensor/views.h"

namespace shardkeep::paddle {
namespace {

using pickle::Object;

// The number of the save that a file belongs to.
std::optional<int64_t> save_of(const std::string& name) {
  for (const char* pattern : {"#.metadata", "#_#.distcp", "#_#.safetensors"}) {
    if (const auto numbers = numbers_in(name, pattern)) return numbers->back();
  }
  return std::nullopt;
}

struct Chunk {
  Region region;
  bool is_flat = false;
  std::string dtype;  // Empty in the oldest files.
  std::string file;
};

struct Chunked {
  std::string key;
  std::vector<std::string> path;  // The keys of the nested state.
  Dims shape;
  std::vector<Chunk> chunks;
};

// What tells the chunks of a tensor apart, in both classes that describe one.
using ChunkId = std::tuple<std::string_view, Dims, Dims>;

ChunkId id_of(std::string_view key, const Object& chunk) {
  const bool is_flat = chunk["is_flattened"].is_true();
  return {key, torch::dims_of(chunk.at("global_offset")),
          is_flat && !chunk["flattened_range"].is_none() ? torch::dims_of(chunk["flattened_range"])
                                                         : Dims()};
}

Chunked chunked_from(std::string_view key, const Object& list,
                     const std::multimap<ChunkId, const Object*>& indices,
                     const std::map<const Object*, std::string_view>& files) {
  Chunked tensor{std::string(key)};
  std::set<Region> seen;
  for (const Object* described : list.elements()) {
    const ChunkId id = id_of(key, *described);
    const auto& [unused, offset, range] = id;
    const Box box{offset, torch::dims_of(described->at("local_shape"))};
    check_shape(box.shape);
    Dims shape = box.shape;
    for (size_t d = 0; d < shape.size() && shape.size() == offset.size(); ++d)
      shape[d] = checked_add(shape[d], offset[d]);
    if (!(*described)["global_shape"].is_none())
      shape = torch::dims_of((*described)["global_shape"]);
    if (seen.empty()) tensor.shape = shape;
    Chunk chunk{Region::of(box), (*described)["is_flattened"].is_true(),
                std::string((*described)["dtype"].text)};
    if (range.size() == 2) chunk.region = {box, range[0], range[1]};
    if (shape.size() != tensor.shape.size() || offset.size() != shape.size() ||
        box.shape.size() != shape.size() || chunk.region.begin > chunk.region.end ||
        chunk.region.end > box.volume())
      fail(Fault::kDamaged, "a chunk of {} is not well formed", quote(key));
    for (size_t d = 0; d < shape.size(); ++d) tensor.shape[d] = std::max(tensor.shape[d], shape[d]);
    const auto [begin, end] = indices.equal_range(id);
    for (auto index = begin; index != end; ++index) {
      const Object& own = (*index->second)["local_shape"];
      if (own.is_none() || torch::dims_of(own) == box.shape) chunk.file = files.at(index->second);
    }
    if (chunk.file.empty()) fail(Fault::kDamaged, "it names no file for a chunk of {}", quote(key));
    if (seen.insert(chunk.region).second) tensor.chunks.push_back(std::move(chunk));
  }
  check_shape(tensor.shape);
  return tensor;
}

std::vector<Chunked> read_metadata(const Object& root) {
  std::multimap<ChunkId, const Object*> indices;
  std::map<const Object*, std::string_view> files;
  root.at("storage_metadata").for_each_member([&](const Object& index, const Object& file) {
    if (index["replica_id"].is_true()) return;
    indices.emplace(id_of(index.at("tensor_key").string(), index), &index);
    files[&index] = file.string();
  });
  std::unordered_map<std::string_view, const Object*> paths;
  root["flat_mapping"].for_each_member(
      [&](const Object& key, const Object& path) { paths[key.string()] = &path; });
  std::vector<Chunked> tensors;
  int64_t budget = kMostPickleObjects;  // A pickle may use one list many times.
  root.at("state_dict_metadata").for_each_member([&](const Object& key, const Object& list) {
    budget -= std::ssize(list.elements());
    if (budget < 0) fail(Fault::kDamaged, "it has too many chunks");
    if (list.elements().empty()) return;
    Chunked& tensor = tensors.emplace_back(chunked_from(key.string(), list, indices, files));
    if (const auto path = paths.find(key.string()); path != paths.end()) {
      if (std::ssize(path->second->elements()) > kDeepestNesting)
        fail(Fault::kDamaged, "it is nested too deeply");
      for (const Object* part : path->second->elements()) tensor.path.emplace_back(part->string());
    }
    if (tensor.path.empty()) tensor.path = {tensor.key};
  });
  return tensors;
}

class ChunkReader {
 public:
  ChunkReader(CheckpointBuilder& builder, std::string folder)
      : builder_(builder), folder_(std::move(folder)) {}

  // `save` is the number of the save that is wanted, if not the last.
  tree::Node read(std::optional<int64_t> save) {
    const std::string path =
        join_path(folder_, fmt::format("{}.metadata", save ? *save : last_save()));
    const auto file = builder_.add_file(path, "the metadata").open();
    const std::vector<Chunked> tensors = reading(path, [&] {
      const pickle::Document document(file, 0, file->size());
      is_flex_ = document.root().class_name().find("flex_checkpoint") != std::string_view::npos;
      return read_metadata(document.root());
    });
    read_files(tensors, path);
    tree::Node root;
    for (const Chunked& tensor : tensors) {
      tree::Node* dict = &root;
      for (const std::string& part : std::span(tensor.path).first(tensor.path.size() - 1)) {
        tree::Node* inner = dict->find(part);
        dict =
            inner != nullptr && inner->form == tree::Node::kDict ? inner : &dict->add({part}, {});
      }
      dict->add({tensor.path.back()}, node_of(tensor));
    }
    return root;
  }

  // Of the layer in `root`, if it is AutoTrainer's. A static graph's files do not have them.
  std::optional<StaticNames> static_names(const tree::Node& root) const {
    const tree::Node* model = root.find("model");
    if (file_name_of(folder_) != kTrainerFolder || model == nullptr ||
        root.find(kStaticNamesKey) != nullptr)
      return std::nullopt;
    StaticNames names{{}, is_flex_};
    bool has_any = false;  // A buffer may have a made-up name too.
    for (const auto& [key, node] : model->members) {
      has_any = has_any || !(node.text.empty() || node.text.starts_with("eager_tmp"));
      names.parameters[key.text] = node.text;
    }
    return has_any ? std::optional(std::move(names)) : std::nullopt;
  }

 private:
  int64_t last_save() {
    std::set<int64_t> saves;
    for (const std::string& name : builder_.store().list(folder_)) {
      if (const auto save = save_of(name)) saves.insert(*save);
    }
    if (saves.size() > 1) {
      builder_.note("",
                    fmt::format("{} has {}, and this is the last. For another, give its .metadata",
                                quote(folder_), count_of(std::ssize(saves), "save")));
    }
    return saves.empty() ? 0 : *saves.rbegin();
  }

  void read_files(const std::vector<Chunked>& tensors, const std::string& by) {
    for (const Chunked& tensor : tensors) {
      for (const Chunk& chunk : tensor.chunks) files_[chunk.file];
    }
    std::vector<std::string> absent;
    for (const auto& [name, nodes] : files_) {
      if (!builder_.store().status(path_within(folder_, name, by))) absent.push_back(name);
    }
    if (!absent.empty())
      fail(Fault::kDamaged, "{} lacks {}", quote(folder_), quote_some(absent, absent.size()));
    int& world_size = builder_.checkpoint().world_size;
    for (auto& [name, nodes] : files_) {
      const int64_t rank = parse_digits(name.substr(0, name.find('_'))).value_or(0);
      if (rank < kMostRanks) world_size = std::max(world_size, static_cast<int>(rank) + 1);
      tree::Node dict =
          read_dict(builder_, builder_.add_file(join_path(folder_, name), "a rank's chunks", rank));
      for (auto& [key, node] : dict.members) nodes[key.text] = std::move(node);
    }
  }

  // Returns a chunk's tensor, checked against the metadata: Paddle keeps the old metadata when it
  // saves into a folder again.
  const tree::Node& stored(const Chunked& tensor, const Chunk& chunk) {
    const tree::Node& node = files_[chunk.file][tensor.key];
    const auto complain = [&](const std::string& what) {
      fail(Fault::kDamaged, "{} {}. Its save was cut off, or the metadata is of another",
           quote(join_path(folder_, chunk.file)), what);
    };
    if (node.form != tree::Node::kTensor) complain(fmt::format("lacks {}", quote(tensor.key)));
    const Spec& spec = *node.item.spec;
    const bool fits = chunk.is_flat || chunk.region.size() <= 1
                          ? volume(spec.shape) == chunk.region.size()
                          : spec.shape == chunk.region.box.shape;
    if (!fits || find_dtype(chunk.dtype).value_or(spec.dtype) != spec.dtype) {
      complain(fmt::format("has {} as {}, which is not what the metadata says", quote(tensor.key),
                           to_string(spec)));
    }
    return node;
  }

  tree::Node node_of(const Chunked& tensor) {
    std::vector<Patch> patches;
    std::vector<Box> boxes;
    const auto filled =
        std::ranges::find_if(tensor.chunks, [](const Chunk& c) { return c.region.size() > 0; });
    tree::Node node = stored(tensor, filled == tensor.chunks.end() ? tensor.chunks[0] : *filled);
    for (const Chunk& chunk : tensor.chunks) {
      if (chunk.region.size() == 0) continue;
      const Item& item = stored(tensor, chunk).item;
      if (item.spec->dtype != node.item.spec->dtype)
        fail(Fault::kDamaged, "in {}, the chunks of {} differ in dtype", quote(folder_),
             quote(tensor.key));
      int64_t at = 0;
      for_each_box(chunk.region, [&](const Box& box) {
        const Item part =
            chunk.region.is_box()
                ? item
                : joined({{reshaped(item, {chunk.region.size()}), at, box.volume()}}, 0);
        patches.push_back({reshaped(part, box.shape), Box::whole(box.shape), box.offset});
        boxes.push_back(box);
        at += box.volume();
      });
    }
    dcp::check_chunks(folder_, tensor.key, tensor.shape, boxes, {});
    node.item = patchwork(node.item, tensor.shape, std::move(patches));
    return node;
  }

  CheckpointBuilder& builder_;
  std::string folder_;
  bool is_flex_ = false;
  std::map<std::string, std::unordered_map<std::string, tree::Node>> files_;
};

// A static graph saves these among its weights, and sets them anew at each step.
void drop_graph_constants(tree::Node& model) {
  std::erase_if(model.members, [](const tree::Member& member) {
    return numbers_in(member.key.text, "learning_rate_#") ||
           numbers_in(member.key.text, "eager_tmp_#");
  });
}

bool has_chunks(Store& store, const std::string& folder) {
  const auto status = store.status(folder);
  return status && status->is_folder &&
         std::ranges::any_of(store.list(folder), is_distributed_name);
}

// PaddleFormers' trainer saves each of these into a folder of its own.
constexpr std::array<std::pair<const char*, const char*>, 4> kParts = {
    {{"model_state", "model"},
     {"optimizer_state", "optimizer"},
     {"master_weight", "optimizer"},
     {"ema_state", "ema"}}};

}  // namespace

bool is_distributed_name(const std::string& name) {
  return save_of(name) && !name.ends_with(".safetensors");
}

std::optional<Checkpoint> open_distributed(const std::shared_ptr<Store>& store,
                                           const std::string& path, const FileStatus& status) {
  const auto save = status.is_folder ? std::nullopt : save_of(file_name_of(path));
  if (!status.is_folder && !save) return std::nullopt;
  std::string folder = status.is_folder ? path : parent_of(path);
  const std::string inner = has_chunks(*store, folder) ? folder : join_path(folder, kTrainerFolder);
  const bool is_one_folder = has_chunks(*store, inner);
  if (!is_one_folder && !has_chunks(*store, join_path(folder, kParts[0].first)))
    return std::nullopt;
  if (file_name_of(inner) == kTrainerFolder) folder = parent_of(inner);
  CheckpointBuilder builder(store, "paddle-dist", folder);
  ChunkReader reader(builder, inner);
  tree::Node root = is_one_folder ? reader.read(save) : tree::Node();
  if (tree::Node* model = root.find("model"); model != nullptr && folder != inner)
    drop_graph_constants(*model);
  const std::optional<StaticNames> names = reader.static_names(root);
  for (const auto& [name, key] : kParts) {
    if (is_one_folder || !store->status(join_path(folder, name))) continue;
    tree::Node part = ChunkReader(builder, join_path(folder, name)).read(std::nullopt);
    tree::Node& dict = root.find(key) != nullptr ? *root.find(key) : root.add({key}, {});
    std::ranges::move(part.members, std::back_inserter(dict.members));
  }
  Record record = read_record(builder, folder);
  reading(folder, [&] { add_nested(builder, std::move(root), std::move(record)); });
  if (names) builder.add(kStaticNamesKey, value_item(names->json()));
  builder.checkpoint().unchecked.emplace_back(
      "that all files are from one save, as Paddle does not tie them to the metadata");
  return std::move(builder).finish();
}

}  // namespace shardkeep::paddle
