#include "formats/torch/file.h"

#include "export/atomic_output.h"
#include "formats/torch/distributed.h"
#include "formats/torch/pickler.h"
#include "formats/torch/unpickler.h"
#include "formats/tree/nesting.h"

namespace shardkeep::torch {
namespace {

// Refuses a renamed file of one DeepSpeed rank, whose tensors may be shards.
void refuse_piece(const pickle::Object& root) {
  if (root["ds_version"].is_none()) return;
  const auto is_placeholder = [&] {
    const pickle::Object& groups = root["param_shapes"];
    bool found = false;
    if (!groups.is_sequence() || groups.elements().empty()) return found;
    groups.element(0).for_each_member([&](const pickle::Object& name, const pickle::Object& shape) {
      const pickle::Object& size = root["module"][name.text].argument(2);
      found = found || (size.is_sequence() && dims_of(size) != dims_of(shape));
    });
    return found;
  };
  const bool is_stage = root.find("module") != nullptr && root["module"].is_none();
  const bool is_partition = !root["optimizer_state_dict"]["partition_count"].is_none();
  if (is_stage || is_partition || root["mp_world_size"].number > 1 || is_placeholder()) {
    fail(Fault::kInvalid,
         "it is one rank's file of a DeepSpeed checkpoint, and cannot be read alone. Give the "
         "folder that has all of them, under the names that DeepSpeed gave");
  }
}

// Gives the distributed tensors of a file that is read alone, which must have all of each.
Unpickler::TensorReader whole_tensors_of(const Archive& archive, CheckpointBuilder& builder) {
  std::map<std::tuple<int64_t, DType, Dims, Dims>, Item> items;
  return [reader = DistributedReader(archive, builder),
          items](const pickle::Object& object) mutable {
    return reader.read(object, [&](const LocalTensor& tensor) {
      if (!tensor.is_whole()) {
        fail(
            Fault::kInvalid,
            "it has only one rank's shards of its tensors, and cannot be read alone. Put the files "
            "of all ranks into one folder, under names that differ only in a number after 'rank', "
            "as in 'rank0.pt' and 'rank1.pt'");
      }
      const Spec& spec = tensor.spec;
      if (tensor.pieces.empty()) return tree::Node::tensor(item_of(spec, {}));
      Item& item =
          items[{tensor.pieces[0].offset, spec.dtype, spec.shape, tensor.pieces[0].strides}];
      if (!item.spec) item = item_of(spec, tensor.pieces);
      return tree::Node::tensor(item);
    });
  };
}

}  // namespace

tree::Node read_state(CheckpointBuilder& builder, const SourceFile& part) {
  const Archive archive = Archive::open(part);
  return reading(part.path(), [&] { return Unpickler(archive, builder).node(archive.root()); });
}

std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status) {
  if (status.is_folder || !Archive::is_one(*store->open(path))) return std::nullopt;
  CheckpointBuilder builder(store, "torch", path);
  const Archive archive = Archive::open(builder.add_file(path, "the checkpoint"));
  reading(path, [&] {
    refuse_piece(archive.root());
    tree::Node root =
        Unpickler(archive, builder, whole_tensors_of(archive, builder)).node(archive.root());
    if (const auto notes = archive.member(kProvenanceName)) {
      tree::add_state(builder, std::move(root), tree::Provenance::decode(*notes));
    } else {
      tree::add_state(builder, std::move(root));
    }
  });
  return std::move(builder).finish();
}

void write(const Conversion& conversion) {
  check_file_destination(conversion);
  const tree::Nested nested = tree::nest(conversion);
  ArchiveWriter writer(conversion);
  writer.add(nested.root, nested.provenance.encode());
  write_whole_file(conversion, writer.output(""));
}

}  // namespace shardkeep::torch
