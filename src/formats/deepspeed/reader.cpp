// Opens a DeepSpeed checkpoint.
#include <deque>

#include "catalog/limits.h"
#include "formats/common/search.h"
#include "formats/deepspeed/folder.h"
#include "formats/deepspeed/rank_reader.h"
#include "formats/deepspeed/record.h"
#include "formats/hf/companions.h"
#include "formats/megatron/folder.h"
#include "formats/tree/naming.h"
#include "formats/tree/shards.h"

namespace shardkeep::deepspeed {
namespace {

using tree::Node;

class TagReader {
 public:
  TagReader(const std::shared_ptr<Store>& store, TagFiles files)
      : files_(std::move(files)),
        builder_(store, files_.is_universal ? "deepspeed-universal" : "deepspeed", files_.folder) {}

  Checkpoint read(const std::string& trainer_folder) && {
    const Model& first = ranks_.emplace_back(builder_, files_.of(0)).model();
    reading(first.archive().path(), [&] { read_layout(first); });
    if (files_.is_universal) {
      ranks_[0].read_universal(files_, tp_ * stages_ > 1 || is_pipeline_);
    } else {
      read_ranks();
    }
    read_guide();
    Node root = std::move(ranks_[0]).state();
    if (!trainer_folder.empty()) hf::add_companions(builder_, trainer_folder, root);
    if (ranks_.size() == 1) {
      reading(files_.folder, [&] { tree::add_state(builder_, std::move(root)); });
      return std::move(builder_).finish();
    }
    // The numbers in the names of the files count only within a model-parallel rank.
    for (Source& file : builder_.checkpoint().sources.files) file.rank.reset();
    tree::ShardCollector shards(builder_, tp_);
    shards.add(0, 0, 0, std::move(root));
    for (int rank = 1; rank < std::ssize(ranks_); ++rank)
      shards.add(rank % tp_, rank / tp_, 0, std::move(ranks_[static_cast<size_t>(rank)]).state());
    return std::move(shards).finish();
  }

 private:
  void read_layout(const Model& first) {
    const pickle::Object& root = first.root();
    is_pipeline_ = root["module"].is_none();
    int64_t count = std::clamp<int64_t>(root["mp_world_size"].number, 1, kMostRanks);
    // Old releases count only the tensor-parallel ranks of a pipeline.
    if (is_pipeline_)
      count = std::max(count, std::min(files_.ranks.rbegin()->first, kMostRanks) + 1);
    int64_t tp = is_pipeline_ ? 1 : count;
    for (const auto& [number, names] : is_pipeline_ ? files_.layers : LayerFiles())
      tp = std::max(tp, std::min(names.rbegin()->first, kMostRanks) + 1);
    if (const pickle::Object& stated = root["checkpoint_parallel_dimensions"]; !stated.is_none()) {
      tp = stated.at("tp_degree").integer(1, kMostRanks);
      count = tp * stated.at("pp_degree").integer(1, kMostRanks / tp);
    }
    count = round_up(count, tp);
    tp_ = static_cast<int>(tp);
    stages_ = static_cast<int>(count / tp);
    Checkpoint& checkpoint = builder_.checkpoint();
    checkpoint.world_size = static_cast<int>(std::min<int64_t>(first.ranks * count, INT32_MAX));
    if (const Node* step = first.rest.find("global_steps")) checkpoint.step = step->integer();
    if (!files_.is_universal && files_.ranks.rbegin()->first >= count) {
      fail(Fault::kDamaged,
           "it is one of {} model-parallel ranks, but its folder has files of mp_rank_{:02}", count,
           files_.ranks.rbegin()->first);
    }
    if (count > 1 || files_.of(0).has_model_per_rank)
      checkpoint.unchecked.emplace_back(
          "that no two ranks' files have changed places, which nothing records");
  }

  void read_ranks() {
    const bool has_partitions = std::ranges::any_of(
        files_.ranks, [](const auto& rank) { return !rank.second.optimizers.empty(); });
    for (int rank = 0; rank < tp_ * stages_; ++rank) {
      RankReader& reader = rank == 0 ? ranks_[0] : ranks_.emplace_back(builder_, files_.of(rank));
      check_same_save(reader.model());
      // Only the job's first rank lists the ties.
      if (rank > 0 && rank < tp_) reader.model().owners = ranks_[0].model().owners;
      if (has_partitions) reader.read_partitions();
      if (is_pipeline_ && rank < tp_) layers_.emplace_back(builder_, files_.layers, rank);
      if (is_pipeline_) layers_of(rank).give_own(reader.model());
      reader.read_training(tp_ * stages_ == 1 && !is_pipeline_);
    }
    if ((ranks_.size() > 1 || is_pipeline_) &&
        std::ranges::any_of(ranks_, &RankReader::has_unnamed_state)) {
      builder_.note_unread_optimizer("without ZeRO's files it is kept by position");
      for (RankReader& reader : ranks_) reader.training() = {};
    }
    if (!is_pipeline_) return;
    if (files_.layers.empty())
      fail(Fault::kDamaged, "in {}, the files of the layers are missing", quote(files_.folder));
    for (size_t rank = 0; rank < ranks_.size(); ++rank)
      layers_of(static_cast<int>(rank)).give_tied(ranks_[rank].model(), ranks_[rank].training());
    for (size_t rank = 0; rank < layers_.size(); ++rank)
      layers_[rank].give_rest(ranks_[rank].model());
  }

  Layers& layers_of(int rank) { return layers_[static_cast<size_t>(rank % tp_)]; }

  void check_same_save(const Model& model) {
    for (const char* key : {"global_steps", "dp_world_size", "mp_world_size"}) {
      if (model.root()[key].number == ranks_[0].model().root()[key].number) continue;
      fail(Fault::kDamaged, "{} is from another save than that of rank 0: its {} is {}",
           quote(model.archive().path()), key, model.root()[key].number);
    }
  }

  void read_guide() {
    const Node& rest = ranks_[0].model().rest;
    builder_.checkpoint().sizes = megatron::sizes_of(rest);
    const Node* record = rest.find(kRecordKey);
    if (record == nullptr) return;
    std::set<std::string> parameters;
    std::set<std::string> buffers;
    for (RankReader& reader : ranks_) {
      for (const tree::Member& member : reader.model().module.members)
        parameters.insert(member.key.text);
      for (const auto& [name, master] : reader.training().masters) parameters.insert(name);
      buffers.insert(reader.model().buffers.begin(), reader.model().buffers.end());
    }
    builder_.checkpoint().own_guide = guide_of(*record, {files_.is_universal ? 1 : tp_,
                                                         {parameters.begin(), parameters.end()},
                                                         {buffers.begin(), buffers.end()}});
  }

  TagFiles files_;
  CheckpointBuilder builder_;
  bool is_pipeline_ = false;
  int tp_ = 1;
  int stages_ = 1;
  std::deque<RankReader> ranks_;  // By stage, then by tensor-parallel rank.
  std::deque<Layers> layers_;
};

std::optional<Checkpoint> open_tag(const std::shared_ptr<Store>& store, const std::string& folder,
                                   const std::string& trainer_folder = "") {
  const std::vector<std::string> names = store->list(folder);
  const bool universal = std::ranges::count(names, "zero") > 0 &&
                         store->status(join_path(folder, "zero")).value_or(FileStatus()).is_folder;
  if (std::ranges::none_of(names, TagFiles::is_ours) &&
      !(universal && store->status(join_path(folder, "zero/optimizer_state.pt")))) {
    return std::nullopt;
  }
  return TagReader(store, TagFiles(folder, names, universal)).read(trainer_folder);
}

}  // namespace

std::optional<Checkpoint> open(const std::shared_ptr<Store>& store, const std::string& path,
                               const FileStatus& status) {
  if (!status.is_folder) {
    if (!TagFiles::is_ours(file_name_of(path))) return std::nullopt;
    return open_tag(store, parent_of(path));
  }
  if (auto checkpoint = open_tag(store, path)) return checkpoint;
  // Follows `latest` here, and not in the search, so that a Trainer's folder opens as DeepSpeed's
  // checkpoint and not as its bare weights.
  const auto latest = named_as_latest(*store, path);
  if (!latest) return std::nullopt;
  if (!store->status(join_path(path, hf::kTrainerState))) return open_tag(store, *latest);
  try {
    return open_tag(store, *latest, path);
  } catch (const Error& error) {
    fail(error.fault(), "{}. If the Trainer saved weights of its own in {}, give their file",
         error.what(), quote(path));
  }
}

}  // namespace shardkeep::deepspeed
