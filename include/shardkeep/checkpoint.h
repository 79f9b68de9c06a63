// One checkpoint: saving it, loading it, and looking into it.
//
// A path is on a file system. To be read, it may be a run's folder (for its newest step), a step's
// folder or a file, in any format that Shardkeep reads. Reading runs no code from a checkpoint.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardkeep/group.h"
#include "shardkeep/state.h"

namespace shardkeep::v1 {

struct SaveOptions {
  Group* group = nullptr;  // Null for one process alone.
  bool overwrite = false;  // Whether a checkpoint at the path may be replaced.
};

// Collective. Writes the state into the folder `path`, and returns once that is durable. After a
// failure or a crash, the folder has this checkpoint whole or what it had before. Nothing may
// change the state meanwhile.
SHARDKEEP_EXPORT void save(const std::string& path, const State& state,
                           const SaveOptions& options = {});

struct LoadOptions {
  Group* group = nullptr;  // Null for one process alone.
  bool strict = true;      // Whether missing and unused names are errors.
  std::string guide = {};  // A reshaping guide: a built-in one's name, or a file's path.
  Warn warn = {};
};

struct Loaded {
  std::optional<int64_t> step;       // If the checkpoint has one.
  std::vector<std::string> missing;  // In this rank's state, and not stored. They are untouched.
  // Stored, and asked for by no rank, though the first part of the name is in some rank's state.
  std::vector<std::string> unused;
};

// Collective. Fills the state, whatever layout and number of ranks saved the checkpoint.
// Floating-point types are cast to each other, and no others. If a name, shape or dtype does not
// suit, it throws before anything is changed. After damage or a failed read, the state may hold
// anything.
SHARDKEEP_EXPORT Loaded load(const std::string& path, const State& state,
                             const LoadOptions& options = {});

struct OpenOptions {
  std::string guide = {};  // As in LoadOptions.
  Warn warn = {};
};

struct TensorInfo {
  std::string name;
  DType dtype = DType::kUInt8;
  Dims shape;
};

// An open checkpoint, in this process alone. Any number of threads may use it at once, and copies
// are cheap. A run's retention leaves its step alone while a copy exists. What rank r saved for
// itself is named "<name>/@r".
class SHARDKEEP_EXPORT Checkpoint {
 public:
  // Reads the index, and leaves the data until it is asked for.
  explicit Checkpoint(const std::string& path, const OpenOptions& options = {});
  Checkpoint(const Checkpoint&) = default;
  Checkpoint& operator=(const Checkpoint&) = default;
  ~Checkpoint() = default;

  // What these return by reference lives as long as the Checkpoint.
  const std::string& format() const;  // As `shardkeep inspect` names it.
  std::optional<int64_t> step() const;
  const std::vector<TensorInfo>& tensors() const;
  const std::vector<std::string>& value_names() const;

  // These fail with kNotFound if there is no such tensor or value.
  const TensorInfo& tensor(const std::string& name) const;
  std::string value(const std::string& name) const;  // JSON.

  // Reads `box` of a tensor, dense and row-major, into `to`, which must have just that size.
  // `dtype` is the stored one or, for a floating-point tensor, any other such type. What is read is
  // checked as far as the format allows. After a failure, `to` may hold anything.
  void read(const std::string& name, const Box& box, DType dtype, std::span<std::byte> to) const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

}  // namespace shardkeep::v1
