// What can be told of a run and of a tensor without reading data.
#pragma once

#include "catalog/checkpoint.h"
#include "native/manifest.h"

namespace shardkeep {

struct StepSurvey {
  int64_t step = 0;
  std::string folder;  // Its name.
  // "committed", "sealed", "incomplete", "damaged", "unreadable" or "superseded".
  std::string state;
  bool rescued = false;
  std::string non_finite;  // The name of a weight that has NaN or Inf.
  native::Metrics metrics;
  std::optional<int64_t> world_size;
  std::optional<int64_t> bytes;
  std::string problem;
};

// By rising step. The result is empty if `path` is not the folder of a run.
std::vector<StepSurvey> survey_run(Store& store, const std::string& path);

struct Cuts {
  int64_t pieces = 0;
  std::string text;  // "whole", "4 pieces along dim 0", "tied to ...".
};

Cuts cuts_of(const Listed& tensor);

}  // namespace shardkeep
