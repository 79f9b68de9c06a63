// Reads what PaddleNLP's trainers record beside the weights and the optimizer.
#pragma once

#include "catalog/builder.h"
#include "formats/paddle/steps.h"
#include "formats/tree/node.h"

namespace shardkeep::paddle {

constexpr const char* kSchedulerFile = "scheduler.pdparams";
constexpr const char* kScalerFile = "scaler.pdparams";

struct Record {
  tree::Node companions;  // The scheduler, the scaler and the trainer's state, under their keys.
  StepCounter counter;
  // The sizes of the job, or 0 where they are not recorded.
  int64_t tp = 0;
  int64_t pp = 0;
  int64_t sharding = 0;
};

// The weights are usable without these files, so one that cannot be read is only noted as a gap.
Record read_record(CheckpointBuilder& builder, const std::string& folder);

// Each member of `from` replaces that of `into` with its key, or is added.
void merge(tree::Node& into, tree::Node from);

}  // namespace shardkeep::paddle
