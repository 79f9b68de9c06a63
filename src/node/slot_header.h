// What a slot says of its snapshot: all that an agent needs to persist it, or a new job to restore
// from it.
#pragma once

#include "base/wire.h"
#include "run/retention.h"

namespace shardkeep {

// The job's settings, for whoever persists its slots.
struct PersistPolicy {
  Retention retention;
  Seconds timeout{600};    // For another rank, and for storage to make progress.
  Seconds linger{600};     // How long slots stay after a crash.
  int64_t write_rate = 0;  // The most bytes in a second, for all ranks of a machine; 0 for any.
};

// Floating-point weights that lie side by side in a data file.
struct WeightRange {
  size_t file = 0;  // Its position in `SlotHeader::files`.
  int64_t offset = 0;
  int64_t size = 0;
  DType dtype = DType::kFloat32;
  bool may_be_mask = false;  // Nothing trains them, so -Inf is there by design.
};

struct SlotHeader {
  SaveAttempt target;
  int rank = 0;
  int local_ranks = 1;  // How many of the job's ranks keep their slots on this node.
  PersistPolicy policy;
  // When the copy began. That is after every rank's copy of the attempt before has ended.
  Clock::time_point taken;
  std::vector<native::DataRecord> files;  // With no digests.
  native::TextRecord values;
  native::TextRecord index;
  bool is_replica = false;  // Of a rank on another machine. It is there only to be restored from.
  std::vector<WeightRange> weights;

  // Of the data files and the values.
  int64_t bytes() const;
};

void put_attempt(WireWriter& out, const native::Attempt& attempt);
native::Attempt get_attempt(WireReader& in);

// For memory only: nothing stored depends on this encoding.
std::string encode_slot_header(const SlotHeader& header);
SlotHeader decode_slot_header(std::string_view bytes);

}  // namespace shardkeep
