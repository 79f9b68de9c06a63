// How a checkpoint's tensors are spread over its top-level keys and its ranks. It reads no data.
#pragma once

#include "catalog/checkpoint.h"

namespace shardkeep {

// What lies under one top-level key. Tied tensors add their bytes once.
struct GroupTotal {
  std::string key;
  int64_t tensors = 0;
  int64_t values = 0;
  int64_t bytes = 0;
};

std::vector<GroupTotal> totals_by_group(std::span<const Listed> items);

// A rank, or a file where the format does not tell which rank wrote it.
struct Owner {
  std::optional<int> rank;
  std::string label;
  std::vector<int64_t> bytes;  // For each group.
};

struct KeptBox {
  Box box;
  size_t owner = 0;
  friend auto operator<=>(const KeptBox&, const KeptBox&) = default;
};

// Tensors of one shape that are cut alike among the same owners.
struct CutPattern {
  Dims shape;
  std::vector<KeptBox> boxes;  // No more than were asked for.
  int64_t pieces = 0;
  std::vector<const Listed*> tensors;
};

struct LayoutSurvey {
  std::vector<GroupTotal> groups;
  std::vector<Owner> owners;  // The ranks in order, and then the files.
  std::vector<CutPattern> patterns;
};

// The result points into `items`, which are the checkpoint's.
LayoutSurvey survey_layout(const Checkpoint& checkpoint, std::span<const Listed> items,
                           int64_t most_boxes);

}  // namespace shardkeep
