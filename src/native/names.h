// The names of the folders and files of a run.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep::native {

constexpr std::string_view kManifestName = "manifest.json";
// In a run's folder: names the job that has the run open, or that did not close it.
constexpr std::string_view kGenerationName = "generation.json";
// In a step's folder: the run was rolled back to before this step.
constexpr std::string_view kSupersededName = "superseded";

// One try at saving a step. Its files carry it in their names, so no other try can touch them.
struct Attempt {
  uint64_t job = 0;     // Random.
  uint32_t serial = 0;  // Rises with each save of the job.

  static Attempt first();
  static std::optional<Attempt> parse(std::string_view text);
  std::string text() const;
  friend bool operator==(const Attempt&, const Attempt&) = default;
};

enum class Role : uint8_t {
  kData,       // A safetensors file with pieces.
  kMeta,       // The checksums of a rank's data files, and its values.
  kIndex,      // Written by rank 0.
  kTemporary,  // A receipt, marker or manifest that is still to be renamed.
  kReceipt,    // The rank's files are durable.
  kVoid,       // The rank failed before its receipt, so the attempt can never be committed.
  kFailed,     // The rank failed later, perhaps even after the commit.
};

struct FileName {
  Role role = Role::kData;
  int rank = 0;
  Attempt attempt;
  int number = 0;  // Of a data file or a temporary file.

  // Returns nothing for a name that Shardkeep does not give. Such a file is never deleted.
  static std::optional<FileName> parse(std::string_view text);
  std::string text() const;
  std::string in(std::string_view folder) const;
};

// "step-000001200".
std::string step_folder_name(int64_t step);
std::optional<int64_t> parse_step_folder_name(std::string_view name);

}  // namespace shardkeep::native
