// Writes a checkpoint as a DCP folder, as if one rank had saved it.
#include <deque>
#include <unordered_set>

#include "export/atomic_output.h"
#include "formats/dcp/folder.h"
#include "formats/dcp/metadata.h"
#include "formats/torch/pickler.h"
#include "formats/tree/nesting.h"

namespace shardkeep::dcp {
namespace {

using tree::Node;

constexpr const char* kMetadataModule = "torch.distributed.checkpoint.metadata";
// PyTorch reads all of a chunk to use any part of it.
constexpr int64_t kLargestChunk = 256 * kMiB;
constexpr int64_t kFullFile = 4 * kGiB;

// Dicts are always entered, lists if they hold a tensor or a dict, and tuples never.
bool is_entered(const Node& node) {
  const auto demands_it = [](const tree::Member& member) {
    return member.node.form == Node::kTensor || is_entered(member.node);
  };
  return node.form == Node::kDict ||
         (node.form == Node::kList && std::ranges::any_of(node.members, demands_it));
}

std::vector<Box> chunks_of(const Dims& shape, DType dtype) {
  const Box whole = Box::whole(shape);
  const int64_t bytes = whole.volume() * size_of(dtype);
  if (bytes <= kLargestChunk) return {whole};
  const auto dim = static_cast<size_t>(
      std::ranges::find_if(shape, [](int64_t size) { return size > 1; }) - shape.begin());
  const int64_t step = std::max<int64_t>(1, kLargestChunk / (bytes / shape[dim]));
  std::vector<Box> boxes;
  for (int64_t at = 0; at < shape[dim]; at += step) {
    boxes.push_back(whole);
    boxes.back().offset[dim] = at;
    boxes.back().shape[dim] = std::min(step, shape[dim] - at);
  }
  return boxes;
}

std::string data_name(size_t number) { return fmt::format("__0_{}{}", number, kDataSuffix); }

// Pickles what PyTorch's Metadata holds.
class MetadataWriter {
 public:
  std::string write(const std::vector<Leaf>& leaves, const std::string& provenance) && {
    const auto by_key = [&](const char* name, void (MetadataWriter::*write)(const Leaf&)) {
      out_.string(name);
      out_.dict([&] {
        for (const Leaf& leaf : leaves) (this->*write)(leaf);
      });
    };
    object(kMetadataModule, "Metadata", [&] {
      by_key("state_dict_metadata", &MetadataWriter::entry);
      by_key("planner_data", &MetadataWriter::path);
      by_key("storage_data", &MetadataWriter::places);
      field("storage_meta").none();
      field("version").string("1.0.0");
      field(kProvenanceAttribute).string(provenance);
    });
    return std::move(out_).finish();
  }

 private:
  pickle::Writer& field(std::string_view name) {
    out_.string(name);
    return out_;
  }

  void object(const char* module, const char* name, const pickle::Writer::Contents& fields) {
    out_.instance(module, name, [&] { out_.dict(fields); });
  }

  void properties(DType dtype) {
    out_.instance(kMetadataModule, "TensorProperties", [&] {
      out_.tuple([&] {
        out_.global("torch", name_of(dtype));
        out_.call("torch.serialization", "_get_layout", [&] { out_.string("torch.strided"); });
        out_.boolean(false);
        out_.call(kMetadataModule, "_MEM_FORMAT_ENCODING", [&] { out_.integer(0); });
        out_.boolean(false);
      });
    });
  }

  void entry(const Leaf& leaf) {
    out_.string(leaf.key);
    if (!leaf.tensor) return object(kMetadataModule, "BytesStorageMetadata", [] {});
    const Spec& spec = *leaf.tensor;
    object(kMetadataModule, "TensorStorageMetadata", [&] {
      field("properties");
      properties(spec.dtype);
      torch::write_size(field("size"), spec.shape);
      field("chunks").list([&] {
        for (const auto& chunk : leaf.chunks) {
          object(kMetadataModule, "ChunkStorageMetadata", [&] {
            torch::write_size(field("offsets"), chunk.first.offset);
            torch::write_size(field("sizes"), chunk.first.shape);
          });
        }
      });
    });
  }

  void path(const Leaf& leaf) {
    field(leaf.key).tuple([&] {
      for (const tree::Key& key : leaf.path) {
        key.is_text ? out_.string(key.text) : out_.integer(parse_digits(key.text).value_or(0));
      }
    });
  }

  void places(const Leaf& leaf) {
    for (const auto& chunk : leaf.chunks) {
      object(kMetadataModule, "MetadataIndex", [&] {
        field("fqn").string(leaf.key);
        field("index").none();
        if (leaf.tensor) torch::write_size(field("offset"), chunk.first.offset);
      });
      object("torch.distributed.checkpoint.filesystem", "_StorageInfo", [&] {
        field("relative_path").string(data_name(chunk.second.file));
        field("offset").integer(chunk.second.offset);
        field("length").integer(chunk.second.length);
      });
    }
  }

  pickle::Writer out_;
};

class Flattener {
 public:
  explicit Flattener(const Conversion& conversion) : conversion_(conversion) {}

  void add(const Node& node) {
    if (!is_entered(node)) return add_leaf(node);
    for (size_t i = 0; i < node.members.size(); ++i) {
      path_.push_back(node.form == Node::kDict ? tree::Key{node.members[i].key.text}
                                               : tree::Key::number(static_cast<int64_t>(i)));
      add(node.members[i].node);
      path_.pop_back();
    }
  }

  std::vector<Leaf> leaves;
  std::deque<torch::ArchiveWriter> files;

 private:
  template <typename... What>
  Place place(const What&... what) {
    if (files.empty() || files.back().size() >= kFullFile) files.emplace_back(conversion_);
    const zip::Writer::Extent extent = files.back().add(what...);
    return {static_cast<uint32_t>(files.size() - 1), extent.offset, extent.size};
  }

  void add_leaf(const Node& node) {
    Leaf leaf{{}, path_, {}, {}};
    for (const tree::Key& key : path_) leaf.key += (&key == path_.data() ? "" : ".") + key.text;
    if (!keys_.insert(leaf.key).second) {
      fail(Fault::kInvalid, "two names would both have the key {} in DCP; change one with --rename",
           quote(leaf.key));
    }
    if (node.form == Node::kTensor) {
      const Spec spec = conversion_.spec_of(*node.item.spec);
      for (const Box& box : chunks_of(spec.shape, spec.dtype)) leaf.chunks[box] = place(node, box);
      leaf.tensor = spec;
    } else {
      leaf.chunks[{}] = place(node);
    }
    leaves.push_back(std::move(leaf));
  }

  const Conversion& conversion_;
  std::vector<tree::Key> path_;
  std::unordered_set<std::string> keys_;
};

}  // namespace

void write(const Conversion& conversion) {
  FolderOutput folder_output(conversion);
  const tree::Nested nested = tree::nest(conversion);
  Flattener flat(conversion);
  flat.add(nested.root);

  for (size_t number = 0; number < flat.files.size(); ++number) {
    folder_output.add(flat.files[number].output(data_name(number)));
  }
  folder_output.add(kMetadataName, MetadataWriter().write(flat.leaves, nested.provenance.encode()));
  folder_output.publish(is_metadata_name,
                        [](const std::string& name) { return name.ends_with(kDataSuffix); });
}

}  // namespace shardkeep::dcp
