// The files in the folder of a tag, sorted by what their names say.
#pragma once

#include <set>

#include "formats/common/file_names.h"
#include "formats/torch/archive.h"

namespace shardkeep::deepspeed {

// The files of one model-parallel rank.
struct RankFileSet {
  RankFileSet(const std::string& folder, int64_t mp_rank);

  std::string folder;
  int64_t mp_rank;
  RankFiles models;             // One for each data-parallel rank in stage 3; otherwise one.
  RankFiles optimizers;         // ZeRO's, by data-parallel rank.
  RankFiles expert_optimizers;  // Without ZeRO, by expert-parallel rank.
  std::map<std::pair<int64_t, int64_t>, std::string> experts;  // By layer and expert.
  bool has_model_per_rank = false;
};

// A pipeline's, by layer and by tensor-parallel rank.
using LayerFiles = std::map<int64_t, std::map<int64_t, std::string>>;

struct TagFiles {
  TagFiles(std::string folder, const std::vector<std::string>& names, bool is_universal = false);
  static bool is_ours(const std::string& name);

  // It is empty if the rank has no file.
  RankFileSet& of(int64_t mp_rank) {
    return ranks.try_emplace(mp_rank, folder, mp_rank).first->second;
  }

  std::string folder;
  std::map<int64_t, RankFileSet> ranks;
  LayerFiles layers;
  bool is_universal;
};

}  // namespace shardkeep::deepspeed
