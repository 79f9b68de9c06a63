#include "formats/paddle/record.h"

#include "catalog/limits.h"
#include "encoding/pickle/reader.h"
#include "formats/hf/companions.h"
#include "formats/paddle/files.h"

namespace shardkeep::paddle {
namespace {

void read_arguments(Store& store, const std::string& path, Record& record) {
  const std::shared_ptr<const ReadFile> file = store.open(path);
  const pickle::Document document(file, 0, file->size());
  const pickle::Object& arguments = document.root();
  const auto size = [&](std::string_view key) {
    const pickle::Object& degree = arguments[key];  // It is -1 where that axis is not used.
    return degree.is_none() ? 0 : std::max<int64_t>(1, degree.integer(-1, kMostRanks));
  };
  record.tp = size("tensor_parallel_degree");
  record.pp = size("pipeline_parallel_degree");
  record.sharding = size("sharding_parallel_degree");
  record.counter.recorded_betas = {arguments["adam_beta1"].real(), arguments["adam_beta2"].real()};
}

}  // namespace

Record read_record(CheckpointBuilder& builder, const std::string& folder) {
  Record record;
  Store& store = builder.store();
  for (const auto& [name, key] : {std::pair<std::string, std::string>{kSchedulerFile, "scheduler"},
                                  {kScalerFile, "scaler"},
                                  {hf::kTrainerState, "trainer_state"}}) {
    const std::string path = join_path(folder, name);
    if (store.status(path)) hf::add_companion(builder, path, key, read_file, record.companions);
  }
  record.counter.recorded_step = builder.checkpoint().step;
  passes([&] { read_arguments(store, join_path(folder, "training_args.bin"), record); });
  return record;
}

void merge(tree::Node& into, tree::Node from) {
  for (const tree::Member& member : from.members) {
    if (member.key.is_text) into.take(member.key.text);
  }
  std::ranges::move(from.members, std::back_inserter(into.members));
}

}  // namespace shardkeep::paddle
