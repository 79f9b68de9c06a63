#include "open/save_mark.h"

#include "formats/common/file_names.h"
#include "formats/deepspeed/model.h"
#include "formats/hf/companions.h"
#include "formats/hf/config.h"
#include "kernels/checksum.h"

namespace shardkeep {
namespace {

// Under PaddleNLP's save_on_each_node, each data-parallel copy of the model has an index and shards
// of its own, whose numbers go on past the count: the second of a model in one shard is "2-of-1".
void renumber_shards(Json& weight_map) {
  for (Json& file : weight_map) {
    const std::string name = file.get<std::string>();
    const hf::Naming naming{std::string_view(name).substr(0, name.find('-')), ".safetensors", ""};
    const auto numbers = naming.numbers_of(name);
    if (numbers && numbers->at(1) > 0)
      file = naming.shard(numbers->at(0) % numbers->at(1), numbers->at(1));
  }
}

uint64_t json_mark(Store& store, const std::string& path) {
  const std::string name = file_name_of(path);
  const bool is_another_programs =
      name == "config.json" &&
      !hf::Config(store, {.format = "hf", .path = parent_of(path)}, "").is_found();
  if (is_another_programs) return 0;
  const std::string text = read_small_file(store, path);
  return interpreting(path, [&] {
    Json json = parse_json(text);
    // Its log has each machine's own timings.
    if (name == hf::kTrainerState) return checksum(dump_json(json.at("global_step")));
    for (const char* key :
         {"_name_or_path", "name_or_path", "base_model_name_or_path", "tensor_parallel_rank"})
      json.erase(key);
    if (json.contains("weight_map")) renumber_shards(json["weight_map"]);
    // PEFT writes a set.
    if (const auto modules = json.find("target_modules"); modules != json.end())
      std::sort(modules->begin(), modules->end());
    return checksum(dump_json(json));
  });
}

// Under use_node_local_storage, a machine's first rank adds its own buffers and client state.
uint64_t deepspeed_mark(const std::shared_ptr<Store>& store, const std::string& path) {
  constexpr int64_t kSample = 1024;  // For a file that has no CRCs.
  CheckpointBuilder builder(store, "deepspeed", path);
  deepspeed::RankFileSet files(parent_of(path), 0);
  files.models.add(0, file_name_of(path));
  const deepspeed::Model model(builder, files, deepspeed::Model::kWithoutExperts);
  auto mark = static_cast<uint64_t>(model.root()["global_steps"].number);
  for (const auto& [key, node] : model.module.members) {
    if (node.form != tree::Node::kTensor || model.buffers.contains(key.text)) continue;
    const Item& weight = node.item;
    mark = mix(mark, checksum(key.text + builder.sample(weight, 0, kSample, weight.spec->dtype)));
    weight.pieces(Box::whole(weight.spec->shape), [&](const Piece& piece) {
      const Source& source = builder.checkpoint().sources.files.at(piece.source);
      if (!source.crc_ranges) return;
      for (const CrcRange& member : source.crc_ranges->meeting(piece.offset, piece.offset + 1))
        mark = mix(mark, member.crc);
    });
  }
  return mark;
}

}  // namespace

std::optional<uint64_t> save_mark(const std::shared_ptr<Store>& store, const std::string& path) {
  const std::string name = file_name_of(path);
  if (name == "training_args.bin") return 0;  // It has the rank, and the host's name.
  if (name.ends_with(".json")) return json_mark(*store, path);
  if (numbers_in(name, "mp_rank_#_model_states.pt")) return deepspeed_mark(store, path);
  return std::nullopt;
}

}  // namespace shardkeep
