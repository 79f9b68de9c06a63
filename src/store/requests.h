// Runs small requests side by side, because an object store takes tens of milliseconds for each.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/parallel.h"
#include "store/url.h"

namespace shardkeep {

// Calls `request(index)` for each index below `count`: side by side if `folder` is a URL, and
// otherwise in order. After an exception none starts, and it is rethrown once all have ended.
template <typename Request>
void for_each_request(std::string_view folder, int64_t count, const Request& request) {
  parallel_for(count, is_url(folder) ? 16 : 1, [&](int64_t index, int) { request(index); });
}

template <typename Items, typename Request>
void request_each(std::string_view folder, Items&& items, const Request& request) {
  for_each_request(folder, std::ssize(items),
                   [&](int64_t index) { request(items[static_cast<size_t>(index)]); });
}

}  // namespace shardkeep
