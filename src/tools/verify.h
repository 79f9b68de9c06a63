// Checks every byte of a checkpoint, and says what is damaged or missing.
#pragma once

#include "catalog/checkpoint.h"
#include "engine/file_rendezvous.h"

namespace shardkeep {

struct Damage {
  std::string message;
  std::vector<std::string> tensors;  // Those that cannot be loaded because of it.
};

struct Verdict {
  std::vector<Damage> damage;
  std::vector<std::string> unchecked;  // What the format gives no means to check.
};

int64_t stored_bytes(const Checkpoint& checkpoint);
int64_t stored_files(const Checkpoint& checkpoint);

struct VerifyOptions {
  bool finite = false;                          // NaN and Inf count as damage.
  std::function<void(int64_t bytes)> announce;  // Told how much will be read.
  // The processes that share the work; each gets the full verdict. `io` is attached to it.
  std::shared_ptr<FileRendezvous> rendezvous = std::make_shared<FileRendezvous>();
};

// Fails if storage gives no answer, which proves no damage.
Verdict verify(const Checkpoint& checkpoint, const IoOptions& io,
               const VerifyOptions& options = {});

}  // namespace shardkeep
