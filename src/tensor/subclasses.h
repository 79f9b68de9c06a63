// A tensor of a subclass is a container. Below it are its inner tensors, and a record.
#pragma once

#include "tensor/catalog.h"

namespace shardkeep {

constexpr std::string_view kSubclassType = "subclass:";  // The rest of the type names the class.
constexpr const char* kSubclassKey = "__subclass__";     // The record's.

inline bool is_subclass(const Spec& spec) {
  return spec.kind == Kind::kContainer && spec.type.starts_with(kSubclassType);
}

// "'w' is a a.B, whose values only its class can work out".
std::string describe_subclass(std::string_view name, const Spec& spec);

// Removes the subclasses with all that is below them, and returns their names.
std::vector<std::string> take_subclasses(std::vector<Entry>& entries);

}  // namespace shardkeep
