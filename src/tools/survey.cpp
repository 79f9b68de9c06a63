#include "tools/survey.h"

#include "base/text.h"
#include "engine/copies.h"
#include "run/quarantine.h"

namespace shardkeep {
namespace {

// Whether it is a node-local folder, whose ranks have all written their parts of the step.
bool is_sealed(Store& store, const std::string& folder) {
  const std::vector<native::FileName> files = native::list_files(store, folder);
  const auto has_receipt = [&](const native::FileName& file) {
    const std::string path =
        native::FileName{native::Role::kReceipt, file.rank, file.attempt}.in(folder);
    bool has = false;
    ignore_errors(
        [&] { has = native::decode_manifest(read_text(store, path), path).is_node_local(); });
    return has;
  };
  return !files.empty() && std::ranges::all_of(files, has_receipt);
}

}  // namespace

std::vector<StepSurvey> survey_run(Store& store, const std::string& path) {
  std::vector<StepSurvey> surveys;
  for (const native::StepFolder& folder : native::list_steps(store, path)) {
    StepSurvey& survey = surveys.emplace_back();
    survey.step = folder.step;
    survey.state = folder.committed ? "committed" : "incomplete";
    survey.folder = file_name_of(folder.path);
    if (folder.superseded) survey.state = "superseded";
    if (!folder.committed && is_sealed(store, folder.path)) survey.state = "sealed";
    if (folder.is_dangling) survey.problem = "a link to nothing";
    if (!folder.committed) continue;
    try {
      const native::Manifest manifest = native::read_manifest(store, folder.path);
      survey.world_size = manifest.world_size;
      survey.rescued = manifest.rescued;
      survey.non_finite = manifest.non_finite;
      survey.metrics = manifest.metrics;
      survey.bytes = native::check_sizes(store, folder.path, manifest);
    } catch (const Error& error) {
      survey.state = error.is_inconclusive() ? "unreadable" : "damaged";
      survey.problem = error.what();
    }
  }
  for (const QuarantinedStep& folder : list_quarantined(store, path)) {
    surveys.push_back({folder.step, file_name_of(folder.path),
                       folder.why == QuarantineReason::kDamaged ? "damaged" : "superseded"});
    surveys.back().problem = "quarantined as " + surveys.back().folder;
  }
  std::ranges::sort(surveys, {}, [](const StepSurvey& s) { return std::pair(s.step, s.folder); });
  return surveys;
}

Cuts cuts_of(const Listed& tensor) {
  const Dims& shape = tensor.item.spec->shape;
  Cuts cuts;
  std::vector<bool> cut(shape.size());
  if (volume(shape) > 0) {
    tensor.item.boxes([&](const StoredBox& stored) {
      const Box& box = stored.box;
      ++cuts.pieces;
      for (size_t d = 0; d < shape.size(); ++d) cut[d] = cut[d] || box.shape[d] != shape[d];
    });
  }
  std::string dims;
  for (size_t d = 0; d < cut.size(); ++d) {
    if (cut[d]) dims += (dims.empty() ? "" : ", ") + std::to_string(d);
  }
  if (!tensor.entry->tied_to.empty()) {
    cuts.text = "tied to " + tensor.entry->tied_to;
  } else if (tensor.entry->copies && tensor.entry->copies->tied_names().empty()) {
    cuts.text = fmt::format("{} copies that differ", tensor.entry->copies->count());
  } else if (tensor.entry->spec().scope == Scope::kBuffer) {
    cuts.text = "one per rank";
  } else if (cuts.pieces > 1) {
    cuts.text = fmt::format("{} along dim {}", count_of(cuts.pieces, "piece"), dims);
  } else {
    cuts.text = "whole";
  }
  return cuts;
}

}  // namespace shardkeep
