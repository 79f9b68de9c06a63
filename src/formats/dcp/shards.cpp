// Opens the safetensors files that each rank writes with HuggingFaceStorageWriter.
#include <set>

#include "formats/common/file_names.h"
#include "formats/dcp/chunks.h"
#include "formats/dcp/folder.h"
#include "formats/safetensors/file.h"
#include "formats/tree/naming.h"
#include "tensor/items.h"

namespace shardkeep::dcp {
namespace {

constexpr std::string_view kShardPattern = "shard-#-model-#-of-#.safetensors";

struct Sharded {
  DType dtype;
  Dims shape;  // As far as the chunks reach.
  std::vector<Piece> pieces;
  std::vector<Box> boxes;
};

void add_chunk(Sharded& tensor, const SourceFile& part, const safetensors::Header::Tensor& chunk,
               const Dims& offset) {
  if (chunk.dtype != tensor.dtype || chunk.shape.size() != tensor.shape.size() ||
      offset.size() != tensor.shape.size()) {
    fail(Fault::kDamaged, "the chunk of {} in {} does not suit the others", quote(chunk.key),
         quote(part.path()));
  }
  const Box box{offset, chunk.shape};
  for (size_t d = 0; d < offset.size(); ++d) {
    tensor.shape[d] = std::max(tensor.shape[d], checked_add(offset[d], chunk.shape[d]));
  }
  if (box.volume() == 0) return;
  tensor.boxes.push_back(box);
  tensor.pieces.push_back(
      {box, part.number, chunk.offset, dense_strides(chunk.shape, size_of(chunk.dtype))});
}

}  // namespace

bool is_shard_name(const std::string& name) { return numbers_in(name, kShardPattern).has_value(); }

Checkpoint open_shards(const std::shared_ptr<Store>& store, const std::string& folder,
                       const std::vector<std::string>& names) {
  std::map<int64_t, RankFiles> by_index;
  int64_t count = 0;
  for (const std::string& name : names) {
    const auto numbers = numbers_in(name, kShardPattern);
    if (!numbers) continue;
    if (!by_index.empty() && numbers->at(2) != count) {
      fail(Fault::kDamaged, "{} has files of several saves, such as {}", quote(folder),
           quote(name));
    }
    count = numbers->at(2);
    by_index.try_emplace(numbers->at(1), folder, "file")
        .first->second.add(numbers->at(0) - 1, name);
  }
  int64_t ranks = 0;
  for (const auto& [index, files] : by_index)
    ranks = std::max(ranks, files.names().rbegin()->first + 1);
  CheckpointBuilder builder(store, "dcp", folder);
  std::vector<std::string> keys;
  std::map<std::string, Sharded> tensors;
  std::set<int> absent;
  for (const auto& [index, files] : by_index) {
    for (const int rank : files.missing(ranks)) absent.insert(rank);
    for (const auto& [rank, name] : files.names()) {
      const SourceFile part =
          builder.add_file(files.path(rank), fmt::format("the data of rank {}", rank), rank);
      const safetensors::Header header = safetensors::header_of(part);
      const std::map<std::string, Dims> offsets = safetensors::chunk_offsets(part, header);
      for (const safetensors::Header::Tensor& chunk : header.tensors) {
        if (!offsets.contains(chunk.key)) {
          fail(Fault::kDamaged, "{} does not say where its chunk of {} belongs", quote(part.path()),
               quote(chunk.key));
        }
        const auto [tensor, added] =
            tensors.try_emplace(chunk.key, Sharded{chunk.dtype, chunk.shape});
        if (added) keys.push_back(chunk.key);
        add_chunk(tensor->second, part, chunk, offsets.at(chunk.key));
      }
    }
  }
  tree::Node root;
  tree::Node& weights = root.add({"model"}, {});
  for (const std::string& key : keys) {
    Sharded& tensor = tensors.at(key);
    Spec spec = reading(folder, [&] { return tensor_spec(tensor.dtype, tensor.shape); });
    check_chunks(folder, key, tensor.shape, tensor.boxes,
                 std::vector(absent.begin(), absent.end()));
    const auto finder = [pieces = std::move(tensor.pieces)](const Box&, const PieceVisitor& visit) {
      std::ranges::for_each(pieces, visit);
    };
    weights.add({key}, tree::Node::tensor(tensor_item(std::move(spec), finder)));
  }
  tree::add_state(builder, std::move(root));
  builder.checkpoint().world_size = static_cast<int>(ranks);
  builder.note("", fmt::format("{} records neither how many ranks saved it nor the full shapes. "
                               "It has files of {}; if there were more, tensors are cut short",
                               quote(folder), count_of(ranks, "rank")));
  if (!absent.empty()) {
    builder.note_risk(
        "model",
        fmt::format("{} lacks a file of {}. That is right only if there was nothing to put in "
                    "it; otherwise tensors are cut short",
                    quote(folder), format_ranks(std::vector(absent.begin(), absent.end()))),
        Risk::kPartialModel);
  }
  int64_t lost = 1;
  while (by_index.contains(lost)) ++lost;
  if (lost <= count) {
    builder.checkpoint().notes.push_back(
        {.key = "model",
         .text = fmt::format(
             "{} has no file shard-*-model-{:05}-of-{:05}.safetensors, and so lacks their tensors",
             quote(folder), lost, count),
         .is_gap = true,
         .is_damage = true,
         .risk = Risk::kPartialModel});
  }
  return std::move(builder).finish();
}

}  // namespace shardkeep::dcp
