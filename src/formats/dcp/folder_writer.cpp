#include "formats/dcp/folder_writer.h"

#include "formats/dcp/folder.h"
#include "tensor/views.h"

namespace shardkeep::dcp {
namespace {

using tree::Node;

constexpr const char* kMetadataModule = "torch.distributed.checkpoint.metadata";
// PyTorch reads all of a chunk to use any part of it.
constexpr int64_t kLargestChunk = 256 * kMiB;
constexpr int64_t kFullFile = 4 * kGiB;

Dims concatenated(Dims first, const Dims& second) {
  for (const int64_t number : second) first.push_back(number);
  return first;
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

}  // namespace

FolderWriter::FolderWriter(const Conversion& conversion, torch::ArchiveWriter::DTypeChoice dtype_of)
    : conversion_(conversion), dtype_of_(std::move(dtype_of)) {
  if (!dtype_of_) dtype_of_ = [&](const Spec& spec) { return conversion.dtype_of(spec); };
}

template <typename... What>
Place FolderWriter::place(const What&... what) {
  if (files_.empty() || files_.back().size() >= kFullFile)
    files_.emplace_back(conversion_, dtype_of_);
  const zip::Writer::Extent extent = files_.back().add(what...);
  return {static_cast<uint32_t>(files_.size() - 1), extent.offset, extent.size};
}

Leaf& FolderWriter::add_leaf(const std::vector<tree::Key>& path) {
  Leaf leaf{{}, path, {}, {}};
  for (const tree::Key& key : path) leaf.key += (&key == path.data() ? "" : ".") + key.text;
  if (!keys_.insert(leaf.key).second) {
    fail(Fault::kInvalid, "two names would both have the key {} in DCP; change one with --rename",
         quote(leaf.key));
  }
  return leaves_.emplace_back(std::move(leaf));
}

void FolderWriter::add_tensor(const std::vector<tree::Key>& path, const Node& tensor,
                              const Dims& stack, const Dims& index) {
  const Dims& shape = tensor.item.spec->shape;
  const Dims origin = Dims::filled(stack.size(), 0);
  const Dims ones = Dims::filled(stack.size(), 1);
  Leaf& leaf = index == origin ? add_leaf(path) : leaves_.back();
  const DType dtype = dtype_of_(*tensor.item.spec);
  if (leaf.tensor && leaf.tensor->dtype != dtype)
    fail(Fault::kInvalid, "{} has another dtype than the rest of its stack", quote(tensor.text));
  leaf.tensor = Spec{.dtype = dtype, .shape = concatenated(stack, shape)};
  const Node member{Node::kTensor, tensor.text, reshaped(tensor.item, concatenated(ones, shape))};
  for (const Box& box : chunks_of(shape, dtype)) {
    const Dims size = concatenated(ones, box.shape);
    leaf.chunks[{concatenated(index, box.offset), size}] =
        place(member, Box{concatenated(origin, box.offset), size});
  }
}

void FolderWriter::add_value(const std::vector<tree::Key>& path, const Node& value) {
  add_leaf(path).chunks[{}] = place(value);
}

void FolderWriter::add_to(FolderOutput& output, const std::string& prefix,
                          const std::string& provenance) const {
  for (size_t number = 0; number < files_.size(); ++number)
    output.add(files_[number].output(prefix + data_name(number)));
  output.add(prefix + kMetadataName, MetadataWriter().write(leaves_, provenance));
}

}  // namespace shardkeep::dcp
