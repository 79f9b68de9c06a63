// How the library reports failures and warnings.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>

#define SHARDKEEP_EXPORT __attribute__((visibility("default")))

namespace shardkeep {

// Write `shardkeep::Error`, and so on. The inner namespace keeps these names from the core's.
namespace v1 {}
#ifndef SHARDKEEP_BUILDING
using namespace v1;
#endif

namespace v1 {

// Every failure is an Error, except that a call may throw std::bad_alloc. The message names the
// file, tensor or rank, and the cause.
class SHARDKEEP_EXPORT Error : public std::runtime_error {
 public:
  // Later releases may add kinds.
  enum class Kind : uint8_t {
    kInvalid,    // The caller asked for something that cannot be done.
    kNotFound,   // A path or a name does not exist.
    kDamaged,    // A checkpoint is incomplete, or differs from what was written.
    kIo,         // Storage refused an operation.
    kTimeout,    // Storage did not answer in time, or the Group failed.
    kDisplaced,  // The run has gone on without this job, or has been deleted.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

// Is told what is no failure but should be known, such as a narrowing cast or a damaged step that
// was skipped. It is called only on the thread that called the library, and must not throw.
// If it is empty, warnings go to the standard error.
using Warn = std::function<void(const std::string& message)>;

}  // namespace v1
}  // namespace shardkeep
