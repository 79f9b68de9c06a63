// The plan of a save. Every rank works out the same one from the same descriptions.
#pragma once

#include "base/numbers.h"
#include "plan/global_layout.h"

namespace shardkeep {

// A region that this rank and others hold, of each of the entries in `members`.
struct ReplicatedRegion {
  std::vector<uint32_t> members;
  Region region;
  int next_holder = 0;  // The holders form a ring, so that each compares itself with one other.
  bool may_differ = false;
  bool is_kept_apart = false;  // Its copies have differed, so each holder stores its own.
};

struct WritePlan {
  Index index;
  std::vector<ReplicatedRegion> replicated;  // Those that the planning rank holds.
  // By position in the index: whether even a save to memory compares its copies in full.
  std::vector<bool> always_compared;
};

struct PlanLimits {
  int64_t least_piece = kMiB;
  int64_t header_bytes = 90'000'000;  // safetensors refuses a header over 100 MB.
  // This many bytes of the smallest replicated tensors are always compared in full.
  int64_t compared_bytes = 32 * kMiB;
};

WritePlan plan_writes(const Descriptions& descriptions, const NameSet& differing, int world_size,
                      int rank, const PlanLimits& limits = {});

}  // namespace shardkeep
