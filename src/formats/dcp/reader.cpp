// Opens a DCP folder. A chunk's archive is looked into only when the chunk is wanted.
#include <set>

#include "base/mutex.h"
#include "catalog/limits.h"
#include "formats/common/file_names.h"
#include "formats/dcp/chunks.h"
#include "formats/dcp/folder.h"
#include "formats/dcp/metadata.h"
#include "formats/torch/signs.h"
#include "formats/torch/unpickler.h"
#include "formats/torch/wrapper.h"
#include "formats/tree/naming.h"
#include "tensor/items.h"
#include "tensor/views.h"

namespace shardkeep::dcp {
namespace {

using SourceFiles = std::vector<SourceFile>;
using tree::Node;

constexpr std::string_view kOwnMetadataPattern = "__#.metadata";

std::optional<int> rank_of(const std::string& file) {
  const auto numbers = numbers_in(file, "__#_#.distcp");
  return numbers && numbers->at(0) < INT32_MAX ? std::optional(static_cast<int>(numbers->at(0)))
                                               : std::nullopt;
}

template <typename Use>
auto with_archive(const SourceFiles& parts, const std::string& key, const Place& place,
                  const Use& use) {
  const SourceFile& part = parts[place.file];
  const auto file = part.open();
  try {
    return use(torch::Archive(part, file, place.offset, place.offset + place.length));
  } catch (const Error& error) {
    fail(error.fault(), "cannot read {} from {} ({}): {}", quote(key), quote(part.path()),
         part.source.role, error.what());
  }
}

class Chunked {
 public:
  Chunked(std::shared_ptr<const SourceFiles> parts, std::string key, DType dtype,
          const std::map<Box, Place>& chunks)
      : parts_(std::move(parts)), key_(std::move(key)), dtype_(dtype) {
    for (const auto& [box, place] : chunks) {
      chunks_.push_back({box, place, nullptr});
      largest_.resize(std::max(largest_.size(), box.shape.size()));
      for (size_t d = 0; d < box.shape.size(); ++d)
        largest_[d] = std::max(largest_[d], box.shape[d]);
    }
  }

  void pieces(const Box& wanted, const PieceVisitor& visit) { search(chunks_, 0, wanted, visit); }

 private:
  struct Chunk {
    Box box;
    Place place;
    std::unique_ptr<const Piece> piece;
  };

  // `chunks` start alike before dimension `d`, and are in order. A stack of experts has millions.
  void search(std::span<Chunk> chunks, size_t d, const Box& wanted, const PieceVisitor& visit) {
    if (chunks.size() == 1 || d == wanted.shape.size()) {
      for (Chunk& chunk : chunks) {
        if (intersect(chunk.box, wanted)) visit(locate(chunk));
      }
      return;
    }
    const auto start = [d](const Chunk& chunk) { return chunk.box.offset[d]; };
    if (chunks.empty()) return;
    auto first = std::ranges::upper_bound(chunks, wanted.offset[d] - largest_[d], {}, start);
    while (first != chunks.end() && start(*first) < wanted.end(d)) {
      const auto last = std::ranges::upper_bound(first, chunks.end(), start(*first), {}, start);
      search({first, last}, d + 1, wanted, visit);
      first = last;
    }
  }

  const Piece& locate(Chunk& chunk) {
    const MutexLock lock(mutex_);
    if (chunk.piece) return *chunk.piece;
    chunk.piece = with_archive(*parts_, key_, chunk.place, [&](const torch::Archive& archive) {
      const auto view = archive.view(archive.root());
      if (const auto wrapper = view ? std::nullopt : torch::Wrapper::of(archive.root())) {
        fail(Fault::kInvalid,
             "it is a {}, and DCP's files of a tensor subclass are not read. Load them with DCP, "
             "and save the state with Shardkeep",
             printable(wrapper->class_name));
      }
      if (!view || view->dtype != dtype_ || view->shape != chunk.box.shape) {
        fail(Fault::kDamaged,
             "its chunk {} is not as the metadata says, which may be from another save",
             to_string(chunk.box));
      }
      return std::make_unique<Piece>(Piece{chunk.box, view->source, view->offset, view->strides});
    });
    return *chunk.piece;
  }

  std::shared_ptr<const SourceFiles> parts_;
  std::string key_;
  DType dtype_;
  Mutex mutex_;  // Guards the `piece` of each chunk.
  std::vector<Chunk> chunks_;
  std::vector<int64_t> largest_;  // Of the chunks, in each dimension.
};

// Builds the nested state from paths that come in any order.
class Nest {
 public:
  // Returns false if the path runs into, or ends at, what is there.
  bool put(std::span<const tree::Key> path, Node node) {
    if (leaf_) return false;
    if (path.empty()) {
      leaf_ = std::move(node);
      return keys_.empty();
    }
    std::unique_ptr<Nest>& child = children_[path[0].text];
    if (!child) {
      child = std::make_unique<Nest>();
      keys_.push_back(path[0]);
    }
    return child->put(path.subspan(1), std::move(node));
  }

  Node finish() && {
    if (leaf_) return std::move(*leaf_);
    Node node;
    if (const auto length = list_length()) {
      node.form = Node::kList;
      for (int64_t i = 0; i < *length; ++i) {
        // DCP stores nothing for an empty dict.
        const auto child = children_.find(std::to_string(i));
        node.add(tree::Key::number(i),
                 child == children_.end() ? Node() : std::move(*child->second).finish());
      }
      return node;
    }
    for (const tree::Key& key : keys_) node.add(key, std::move(*children_[key.text]).finish());
    return node;
  }

 private:
  // Returns nothing unless the keys are positions, with few enough gaps to be those of a list.
  std::optional<int64_t> list_length() const {
    constexpr int64_t kMostPerMember = 64;
    int64_t length = 0;
    for (const tree::Key& key : keys_) {
      const auto position = key.is_text ? std::nullopt : parse_digits(key.text);
      if (!position || *position >= kMostPerMember * std::ssize(keys_)) return std::nullopt;
      length = std::max(length, *position + 1);
    }
    return keys_.empty() ? std::nullopt : std::optional(length);
  }

  std::optional<Node> leaf_;
  std::vector<tree::Key> keys_;
  std::unordered_map<std::string, std::unique_ptr<Nest>> children_;
};

class FolderReader {
 public:
  FolderReader(CheckpointBuilder& builder, const std::string& folder)
      : builder_(builder), folder_(folder) {}

  Contents read(const std::vector<std::string>& names) && {
    read_metadata(names);
    add_data_files();
    Nest nest;
    for (const Leaf& leaf : metadata_.leaves) {
      if (nest.put(leaf.path, leaf.tensor ? tensor(leaf, *leaf.tensor) : value(leaf))) continue;
      fail(Fault::kDamaged, "in {}, the key {} collides with another", quote(folder_),
           quote(leaf.key));
    }
    Node root = std::move(nest).finish();
    if (root.form == Node::kList) root.form = Node::kDict;
    builder_.checkpoint().unchecked.emplace_back(
        "that the data files and the metadata are from one save, which nothing records");
    return {std::move(root), std::move(metadata_.provenance)};
  }

 private:
  void read_metadata(const std::vector<std::string>& names) {
    if (std::ranges::count(names, kMetadataName) > 0) {
      return metadata_.read(builder_.add_file(join_path(folder_, kMetadataName), "the metadata"));
    }
    RankFiles own(folder_, "metadata");
    int64_t ranks = 0;
    for (const std::string& name : names) {
      if (const auto numbers = numbers_in(name, kOwnMetadataPattern)) {
        own.add(numbers->at(0), name);
        ranks = std::max(ranks, numbers->at(0) + 1);
      }
      ranks = std::max<int64_t>(ranks, rank_of(name).value_or(-1) + 1);
    }
    if (own.empty()) {
      fail(Fault::kDamaged,
           "{} has .distcp files but no {}: the save did not finish, or a copy left out that "
           "hidden file",
           quote(folder_), kMetadataName);
    }
    own.check(std::min(ranks, kMostRanks));
    for (const auto& [rank, name] : own.names()) {
      metadata_.read(
          builder_.add_file(own.path(rank), fmt::format("the metadata of rank {}", rank)));
    }
    builder_.checkpoint().unchecked.emplace_back(
        "that the ranks' copies of what was not sharded are equal; the lowest rank's is used");
  }

  void add_data_files() {
    std::set<int> absent;
    std::vector<std::string> absent_names;
    int& world_size = builder_.checkpoint().world_size;
    for (const auto& [file, size] : metadata_.files) {
      const std::string path = path_within(folder_, file, join_path(folder_, kMetadataName));
      const auto rank = rank_of(file);
      world_size = std::max(world_size, rank.value_or(0) + 1);
      if (rank && !builder_.store().status(path)) {
        absent.insert(*rank);
        absent_names.push_back(file);
        continue;
      }
      parts_->push_back(
          builder_.add_file(path, rank ? fmt::format("the data of rank {}", *rank) : "data", rank));
    }
    if (!absent.empty()) {
      fail(Fault::kDamaged, "in {}, the data of {} is missing: {}", quote(folder_),
           format_ranks(std::vector(absent.begin(), absent.end())), quote_some(absent_names));
    }
    for (size_t i = 0; i < parts_->size(); ++i) {
      const SourceFile& part = (*parts_)[i];
      if (part.source.size >= metadata_.files[i].size) continue;
      part.open();
      fail(Fault::kDamaged, "{} ({}) is cut off: it has {} bytes, and should have {}",
           quote(part.path()), part.source.role, part.source.size, metadata_.files[i].size);
    }
  }

  // Only a chunk's own archive says that it is a conjugate view. Returns nothing if none is.
  std::optional<Item> with_conjugates(const Leaf& leaf, const Spec& spec) const {
    std::vector<Patch> patches;
    bool has_any = false;
    for (const auto& [box, place] : leaf.chunks) {
      const auto view = with_archive(*parts_, leaf.key, place, [](const torch::Archive& archive) {
        return archive.signed_view(archive.root());
      });
      if (!view || view->dtype != spec.dtype || view->shape != box.shape) return std::nullopt;
      has_any = has_any || view->is_conjugated || view->is_negated;
      const auto item = torch::with_signs_applied(*view, builder_.checkpoint().sources);
      patches.push_back({item.value_or(Item()), Box::whole(box.shape), box.offset});
    }
    if (!has_any) return std::nullopt;
    const Item like = patches[0].item;
    return patchwork(like, spec.shape, std::move(patches));
  }

  Node tensor(const Leaf& leaf, const Spec& spec) const {
    std::vector<Box> boxes;
    boxes.reserve(leaf.chunks.size());
    std::vector<StoredBox> stored;
    stored.reserve(leaf.chunks.size());
    for (const auto& [box, place] : leaf.chunks) {
      boxes.push_back(box);
      stored.push_back({box, (*parts_)[place.file].number});
    }
    check_chunks(folder_, leaf.key, spec.shape, boxes, {});
    if (is_complex(spec.dtype)) {
      if (auto item = with_conjugates(leaf, spec)) return Node::tensor(std::move(*item));
    }
    const auto chunked = std::make_shared<Chunked>(parts_, leaf.key, spec.dtype, leaf.chunks);
    const auto finder = [chunked](const Box& wanted, const PieceVisitor& visit) {
      chunked->pieces(wanted, visit);
    };
    return Node::tensor(tensor_item(spec, finder, std::move(stored)));
  }

  Node value(const Leaf& leaf) {
    if (leaf.chunks.empty()) {
      fail(Fault::kDamaged, "in {}, no file has the value {}", quote(folder_), quote(leaf.key));
    }
    return with_archive(*parts_, leaf.key, leaf.chunks.begin()->second,
                        [&](const torch::Archive& archive) {
                          return torch::Unpickler(archive, builder_).node(archive.root());
                        });
  }

  CheckpointBuilder& builder_;
  std::string folder_;
  Metadata metadata_;
  std::shared_ptr<SourceFiles> parts_ = std::make_shared<SourceFiles>();
};

}  // namespace

Contents read_folder(CheckpointBuilder& builder, const std::string& folder) {
  return FolderReader(builder, folder).read(builder.store().list(folder));
}

bool is_metadata_name(const std::string& name) {
  return name == kMetadataName || numbers_in(name, kOwnMetadataPattern);
}

std::optional<Checkpoint> open_with(const std::shared_ptr<Store>& store, const std::string& path,
                                    const FileStatus& status, Dialect dialect) {
  const auto is_ours = [](const std::string& name) {
    return is_metadata_name(name) || name.ends_with(kDataSuffix);
  };
  const std::string folder = status.is_folder ? path : parent_of(path);
  if (!status.is_folder && is_shard_name(file_name_of(path))) {
    return open_shards(store, folder, store->list(folder));
  }
  if (!status.is_folder && !is_ours(file_name_of(path))) return std::nullopt;
  const std::vector<std::string> names = store->list(folder);
  if (std::ranges::any_of(names, is_ours)) {
    CheckpointBuilder builder(store, "dcp", folder);
    auto [root, provenance] = FolderReader(builder, folder).read(names);
    if (!provenance.empty()) {
      tree::add_state(builder, std::move(root), tree::Provenance::decode(provenance));
    } else if (!dialect(builder, root)) {
      tree::add_state(builder, std::move(root));
    }
    return std::move(builder).finish();
  }
  if (std::ranges::any_of(names, is_shard_name)) return open_shards(store, folder, names);
  return std::nullopt;
}

}  // namespace shardkeep::dcp
