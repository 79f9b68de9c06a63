// Turns the public interface's arguments into the core's, and the core's errors into its own.
#pragma once

#include "base/error.h"
#include "base/log.h"
#include "comm/group.h"
#include "open/apply_guide.h"
#include "shardkeep/group.h"
#include "shardkeep/state.h"

namespace shardkeep::v1 {

namespace core = ::shardkeep;

Error to_public(const core::Error& error);

// Every public function that can fail runs its body in this.
template <typename Work>
decltype(auto) guarded(const Work& work) {
  try {
    return work();
  } catch (const core::Error& error) {
    throw to_public(error);
  }
}

core::DType to_core(DType dtype);
core::Box to_core(const Box& box);
Log to_core(const Warn& warn);
std::shared_ptr<core::Group> to_core(Group* group);

// So that a later change of the current folder moves nothing. `what` is for the message.
std::string absolute_path(const std::string& path, std::string_view what = "the path");

GuideOptions guide_options_for(const std::string& guide);

}  // namespace shardkeep::v1
