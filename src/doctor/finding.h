// What the doctor has found out about one thing.
#pragma once

#include <functional>
#include <string>

namespace shardkeep::doctor {

enum class Severity : uint8_t {
  kOk,
  kSkipped,  // It does not apply here, or could not be looked at.
  kWarning,  // A job works, but slower, or with less protection than it could have.
  kProblem,  // A job fails, or a crash loses what it should not.
};

struct Finding {
  std::string check;
  Severity severity = Severity::kOk;
  std::string found;
  std::string advice;  // What to change. Every warning and problem has one.
};

using Note = std::function<void(Finding)>;

}  // namespace shardkeep::doctor
