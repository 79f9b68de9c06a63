// Turns DeepSpeed's universal_checkpoint_info into a guide.
#pragma once

#include "formats/tree/node.h"
#include "guide/guide.h"

namespace shardkeep::deepspeed {

constexpr const char* kRecordKey = "universal_checkpoint_info";

struct Described {
  int64_t tp = 1;
  std::vector<std::string> parameters;
  std::vector<std::string> buffers;  // The record's default is not for them.
};

// Returns nothing if the record says nothing. What no rule can express becomes a refuse rule.
std::optional<GuideText> guide_of(const tree::Node& record, const Described& model);

}  // namespace shardkeep::deepspeed
