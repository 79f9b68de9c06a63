// The fixed parts of a zip archive.
#pragma once

#include <cstdint>
#include <string_view>

namespace shardkeep::zip {

constexpr std::string_view kLocalMark = "PK\3\4";
constexpr std::string_view kDescriptorMark = "PK\7\10";
constexpr std::string_view kEntryMark = "PK\1\2";
constexpr std::string_view kEndMark = "PK\5\6";
constexpr std::string_view kEnd64Mark = "PK\6\6";
constexpr std::string_view kLocatorMark = "PK\6\7";

constexpr int64_t kLocalSize = 30;
constexpr int64_t kEntrySize = 46;
constexpr int64_t kEndSize = 22;
constexpr int64_t kEnd64Size = 56;
constexpr int64_t kLocatorSize = 20;

// In a field of 32 bits: the number is in the extra field with this id.
constexpr int64_t kSeeZip64 = 0xFFFFFFFF;
constexpr int64_t kZip64Field = 1;

}  // namespace shardkeep::zip
