// Waits for what another machine has written: on a network file system it may show late.
#pragma once

#include "base/clock.h"
#include "store/store.h"
#include "store/url.h"

namespace shardkeep {

// NFS's caches last a minute by default.
constexpr Seconds kLongestLateness(90);

// An object store shows a write to all as soon as it is done.
inline bool may_show_late(Store& store, const std::string& path) {
  return !is_url(path) && store.is_remote(path);
}

// Returns whether `is_seen`, which looks at `path`, is true. Where writes may show late, it waits.
template <typename Look>
bool comes_into_view(Store& store, const std::string& path, const Look& is_seen) {
  return is_seen() || (may_show_late(store, path) && retry_for(kLongestLateness, is_seen));
}

}  // namespace shardkeep
