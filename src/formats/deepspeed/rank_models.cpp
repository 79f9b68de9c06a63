// Reads the model file that each rank writes in stage 3.
#include "formats/deepspeed/flat.h"
#include "formats/deepspeed/training.h"

namespace shardkeep::deepspeed {
namespace {

using pickle::Object;
using Views = std::unordered_map<std::string, torch::View>;

struct RankModel {
  Views fragments;
  Views buffers;
};

RankModel read_rank_model(const torch::Archive& archive, const Model& model) {
  for (const char* key : {"global_steps", "dp_world_size"}) {
    if (archive.root()[key].number == model.root()[key].number) continue;
    fail(Fault::kDamaged, "it is from another save than that of rank 0: its {} is {}, not {}", key,
         archive.root()[key].number, model.root()[key].number);
  }
  RankModel found;
  archive.root()["frozen_param_fragments"].for_each_member(
      [&](const Object& name, const Object& tensor) {
        if (const auto view = archive.view(tensor))
          found.fragments.emplace(plain_name(name), *view);
      });
  archive.root()["module"].for_each_member([&](const Object& name, const Object& tensor) {
    const std::string key = plain_name(name);
    const auto view = model.buffers.contains(key) ? archive.view(tensor) : std::nullopt;
    if (view) found.buffers.emplace(key, *view);
  });
  return found;
}

// Statistics such as BatchNorm's are each rank's own. The CRCs tell, with no data read.
void keep_differing_buffers(CheckpointBuilder& builder, const std::vector<RankModel>& ranks,
                            Model& model) {
  for (auto& [key, node] : model.module.members) {
    std::vector<const torch::View*> views;
    for (const RankModel& rank : ranks) {
      const auto found = rank.buffers.find(key.text);
      if (found != rank.buffers.end()) views.push_back(&found->second);
    }
    const auto is_alike = [&](const torch::View* view) {
      return view->storage.crc == views[0]->storage.crc;
    };
    if (views.size() != ranks.size() || std::ranges::all_of(views, is_alike)) continue;
    std::vector<Item> items;
    items.reserve(views.size());
    for (const torch::View* view : views) items.push_back(view->item(Scope::kBuffer));
    node.item = items[0];
    builder.add_copies(node.item, std::move(items));
  }
}

}  // namespace

std::vector<std::pair<std::string, Item>> read_rank_models(CheckpointBuilder& builder,
                                                           const RankFileSet& files, Model& model) {
  files.models.check(model.ranks);
  std::vector<SourceFile> parts;
  for (int64_t rank = 1; rank < model.ranks; ++rank) {
    parts.push_back(builder.add_file(files.models.path(rank),
                                     fmt::format("the model file of rank {}", rank), rank));
  }
  std::vector<RankModel> ranks(parts.size() + 1);
  ranks[0] =
      reading(model.archive().path(), [&] { return read_rank_model(model.archive(), model); });
  torch::for_each_archive(parts, [&](size_t index, const torch::Archive& archive) {
    ranks[index + 1] = read_rank_model(archive, model);
  });
  // Under model parallelism, these ranks are only some of the job's.
  if (model.root()["mp_world_size"].number <= 1) keep_differing_buffers(builder, ranks, model);

  std::vector<std::pair<std::string, Item>> frozen;
  for (const Shaped& parameter : reading(model.archive().path(), [&] {
         return shapes_in(model.root()["frozen_param_shapes"]);
       })) {
    const FlatLayout layout = FlatLayout::sliced({parameter}, model.ranks);
    std::vector<torch::View> views;
    for (const RankModel& rank : ranks) {
      const auto found = rank.fragments.find(parameter.name);
      views.push_back(found == rank.fragments.end() ? torch::View() : found->second);
    }
    if (const auto misfit = layout.find_misfit(views)) {
      fail(Fault::kDamaged, "{} lacks the slice of the frozen {} that rank {} should have",
           quote(files.models.path(static_cast<int64_t>(*misfit))), quote(parameter.name), *misfit);
    }
    frozen.emplace_back(parameter.name, layout.items(std::move(views))[0]);
  }
  return frozen;
}

}  // namespace shardkeep::deepspeed
