// Writes a conversion's files in chunks, so that ranks can share it and a later run can resume it.
#pragma once

#include "engine/output.h"
#include "export/staging_dir.h"
#include "store/url.h"

namespace shardkeep {

// An object store takes each file from one process, in one go.
inline bool takes_chunks(const std::string& path) { return !is_url(path); }

struct WriteJob {
  std::vector<Output> outputs;
  // The staging folder is in the destination, not beside it. Rank 0 decides.
  bool is_inside = false;
  bool wants_checksums = false;
  // Called on rank 0, when the staged output is complete and durable and the source has been found
  // valid. `checksums` are by output, if they are wanted.
  std::function<void(StagingDir& staging, const std::vector<std::vector<uint64_t>>& checksums)>
      publish;
};

// On every rank, it returns when the output has been published.
void write_resumably(const Conversion& conversion, const WriteJob& job);

}  // namespace shardkeep
