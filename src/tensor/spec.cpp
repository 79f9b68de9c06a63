#include "tensor/spec.h"

#include <fmt/core.h>

#include "base/text.h"

namespace shardkeep {

std::string to_string(const Spec& spec) {
  if (spec.kind == Kind::kValue) return "a plain value";
  if (spec.kind == Kind::kContainer)
    return fmt::format("a {} of tensors", printable(spec.type.substr(0, spec.type.find('|'))));
  return fmt::format("a tensor of {} {}", name_of(spec.dtype), to_string(spec.shape));
}

}  // namespace shardkeep
