// Writes the files of a conversion: shared among its ranks, and from where an earlier one stopped.
#pragma once

#include "engine/output.h"
#include "export/staging_dir.h"
#include "store/url.h"

namespace shardkeep {

// An object store takes each file from one process, in one go.
inline bool takes_chunks(const std::string& path) { return !is_url(path); }

struct WriteJob {
  std::vector<Output> outputs;
  bool is_inside = false;  // The workplace is in the destination, not beside it. Rank 0's counts.
  bool wants_checksums = false;
  // Called on rank 0, when the draft is whole and durable and the source has been found sound.
  // `checksums` are by output, if they are wanted.
  std::function<void(StagingDir& staging, const std::vector<std::vector<uint64_t>>& checksums)>
      publish;
};

// On every rank, it returns when the output has been published.
void write_resumably(const Conversion& conversion, const WriteJob& job);

}  // namespace shardkeep
