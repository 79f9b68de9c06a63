// The callback for notices: things that a user should hear of, but that are not errors.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace shardkeep {

enum class Level : uint8_t { kInfo, kWarning };

// Called only on the thread that called into the library, never on a background thread.
using Log = std::function<void(Level, const std::string&)>;

}  // namespace shardkeep
