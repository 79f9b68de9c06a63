// Shows the folders that the machines of a job each have as one, so that any reader can open a
// checkpoint whose files are spread over them. A file that is elsewhere is read from another rank.
#pragma once

#include "load/census.h"

namespace shardkeep {

// It is read-only, and takes the census's paths. `own` is this machine's storage. It keeps up to
// `cache_bytes` of other machines' files, from around the small reads that readers make.
std::shared_ptr<Store> spread_store(std::shared_ptr<Store> own, std::shared_ptr<Census> census,
                                    int64_t cache_bytes);

}  // namespace shardkeep
