// The one exception type that Shardkeep throws, and the way to throw it.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

namespace shardkeep {

enum class Fault : uint8_t {
  kInvalid,    // The caller asked for something that cannot be done.
  kNotFound,   // Storage has answered that a path does not exist.
  kDamaged,    // A checkpoint is incomplete, or differs from what was written.
  kIo,         // An operation on storage failed, which says nothing of what is there.
  kTimeout,    // A rank or the store did not answer in time.
  kCancelled,  // The user interrupted the work.
  kDisplaced,  // The run has gone on without this job, or is no longer where it was.
};

// The message names the file, tensor or rank, the cause, and what to do where that is known.
class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }
  // Whether storage gave no answer. Such an error proves neither absence nor damage.
  bool is_inconclusive() const {
    return fault_ == Fault::kIo || fault_ == Fault::kTimeout || fault_ == Fault::kCancelled;
  }

 private:
  Fault fault_;
};

template <typename... Args>
[[noreturn]] void fail(Fault fault, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fault, fmt::format(format, std::forward<Args>(args)...));
}

// Returns the Error that `work` throws, if any, so that the caller can tell other ranks of it.
// A cancellation, and an exception that is no Error, pass through to the user's program.
template <typename Work>
std::optional<Error> capture_error(const Work& work) {
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    if (error.fault() == Fault::kCancelled) throw;
    return error;
  } catch (const std::bad_alloc&) {
    return Error(Fault::kIo, "out of memory");
  }
}

// As capture_error, but lets nothing pass: for a thread that has no caller to throw to.
template <typename Work>
std::optional<Error> capture_any_error(const Work& work) {
  try {
    work();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return Error(Fault::kIo, error.what());
  }
}

// Runs a step whose failure does no harm, such as a clean-up after another failure.
// Returns whether it succeeded. No decision about what is stored may rest on that: see `passes`.
template <typename Step>
bool ignore_errors(const Step& step) {
  try {
    step();
    return true;
  } catch (const Error&) {
    return false;
  }
}

// Runs a check of what is stored. Returns false if the check finds something absent, damaged or
// invalid. If storage gives no answer, the error is passed on.
template <typename Check>
bool passes(const Check& check) {
  try {
    check();
    return true;
  } catch (const Error& error) {
    if (error.is_inconclusive()) throw;
    return false;
  }
}

}  // namespace shardkeep
