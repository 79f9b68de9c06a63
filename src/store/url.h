// Paths that are URLs, such as "s3://bucket/run".
#pragma once

#include <string>
#include <string_view>

namespace shardkeep {

// Returns "s3://bucket", or an empty text if `path` is no URL.
std::string_view url_root(std::string_view path);

inline bool is_url(std::string_view path) { return !url_root(path).empty(); }

// Returns the URL without ".", "..", and doubled or trailing slashes. Fails on a URL that may hold
// a secret, and does not repeat it: paths are shown in messages and on command lines.
std::string normal_url(std::string_view url);

}  // namespace shardkeep
