#include "formats/deepspeed/partitions.h"

#include "catalog/limits.h"

namespace shardkeep::deepspeed {

using pickle::Object;

Partitions::Partitions(CheckpointBuilder& builder, const RankFileSet& files, int64_t ranks) {
  files.optimizers.check(ranks);
  std::vector<SourceFile> parts;
  parts.reserve(static_cast<size_t>(ranks));
  for (int64_t rank = 0; rank < ranks; ++rank) {
    parts.push_back(builder.add_file(files.optimizers.path(rank),
                                     fmt::format("the optimizer file of rank {}", rank), rank));
  }
  archives_.resize(parts.size());
  torch::for_each_archive(parts, [&](size_t rank, torch::Archive archive) {
    archive.root().at("optimizer_state_dict");
    if (rank > 0) archive.close();
    archives_[rank] = std::make_unique<torch::Archive>(std::move(archive));
  });
  is_stage3_ = state(0).find("single_partition_of_fp32_groups") == nullptr;
  const auto is_placed = [&](const Object* master) { return archive(0).view(*master).has_value(); };
  if (is_stage3_ &&
      (!masters(0).is_sequence() || !std::ranges::all_of(masters(0).elements(), is_placed))) {
    fail(Fault::kInvalid,
         "{} holds no master weights. With offloading to NVMe they are in 'offloaded_tensors', "
         "which is not supported",
         describe(0));
  }
  for (size_t rank = 0; rank < size(); ++rank) {
    reading(archive(rank).path(), [&] {
      const Object& counts = state(rank).at("partition_count");
      int64_t most = counts.is_sequence() ? 0 : counts.integer();
      for (const Object* count : counts.is_sequence() ? counts.elements() : Object::Items()) {
        most = std::max(most, count->integer());
      }
      // Groups of experts have fewer partitions.
      const bool fits = most == ranks || (!files.experts.empty() && most > 0 && ranks % most == 0);
      if (fits && masters(rank).is_sequence() && masters(rank).elements().size() == group_count())
        return;
      fail(Fault::kDamaged,
           "this file of rank {} is not from the same save as the model file: it is one of {}, and "
           "there should be {}, all with the same groups",
           rank, most, ranks);
    });
  }
}

const Object& Partitions::masters(size_t rank) const {
  return state(rank)[is_stage3_ ? "fp32_flat_groups" : "single_partition_of_fp32_groups"];
}

const Object& Partitions::inner(size_t rank) const {
  return state(rank)[is_stage3_ ? "optimizer_state_dict" : "base_optimizer_state"];
}

int64_t Partitions::count(size_t group) const {
  const Object& counts = state(0).at("partition_count");
  return (counts.is_sequence() ? counts.element(group) : counts).integer(1, kMostRanks);
}

torch::View Partitions::master(size_t rank, size_t group) const {
  const auto view = archive(rank).view(masters(rank).element(group));
  if (!view)
    fail(Fault::kDamaged, "{} has no tensor for the weights of group {}", describe(rank), group);
  return *view;
}

const Object& Partitions::opt_states(size_t rank, size_t group) const {
  if (inner(rank).is_sequence()) return inner(rank).element(group);
  const Object* found = &Object::none();
  inner(rank)["state"].for_each_member([&](const Object& key, const Object& opt_states) {
    if (key.type == pickle::Type::kInt && key.number == static_cast<int64_t>(group))
      found = &opt_states;
  });
  return *found;
}

std::string Partitions::describe(size_t rank) const {
  return fmt::format("the optimizer file of rank {} ({})", rank,
                     quote(file_name_of(archive(rank).path())));
}

}  // namespace shardkeep::deepspeed
