// The program's commands. Each prints its result and returns the exit status.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/io_options.h"
#include "open/apply_guide.h"
#include "tools/prune.h"

namespace shardkeep::cli {

enum Status : uint8_t {
  kSuccess = 0,
  kFinding = 1,  // Damage, a difference, or a step that could not be persisted.
  kTrouble = 2,  // Wrong usage, or unreadable input.
  kInterrupted = 130,
};

struct GuideArguments {
  std::string guide;
  std::string config;
  std::vector<std::string> settings;
  bool reverse = false;
  std::vector<std::string> allowed;
};

GuideOptions guide_options_of(const GuideArguments& arguments,
                              GuideOptions::TargetNaming target_naming = GuideOptions::kOtherNames);

struct SplitArguments {
  bool is_on = false;
  std::string meeting;  // Empty for the folder that holds the command's path.
  int64_t timeout = 600;
};

struct Common {
  std::shared_ptr<Store> store;
  std::string program;  // The path of the shardkeep program, even where Python hosts it.
  bool json = false;
  IoOptions io;
  GuideArguments guide;
  SplitArguments split;
};

struct ConvertArguments {
  std::string source;
  std::string destination;
  std::string format;  // Empty to go by the destination's name.
  std::string dtype;
  std::vector<std::string> only;
  std::vector<std::string> renames;
  std::vector<std::string> copies;
  std::string max_shard_size;
  std::string names_from;
  int64_t tp = 1;
  int64_t pp = 1;
  int64_t ep = 1;
  std::vector<int64_t> stage_layers;
  bool merge_adapter = false;
  std::string base;
  bool force = false;
  bool dry_run = false;
};

struct NodeArguments {
  std::string run;  // Empty for all of the user's.
  std::string shared_memory = "/dev/shm";
  bool detach = false;
  bool force = false;
  bool dry_run = false;
};

struct DoctorArguments {
  std::string path = ".";
  std::string shared_memory = "/dev/shm";
  bool crashes = false;
};

Status inspect(const std::string& path, bool html, const Common& common);
Status verify(const std::string& path, bool finite, const Common& common);
// Every step of a run.
Status verify_run(const std::string& run, bool finite, const Common& common);
Status diff(const std::string& a, const std::string& b, const Common& common);
Status convert(const ConvertArguments& arguments, const Common& common);
// Lists the built-in guides if `path` is empty.
Status guide(const std::string& path, const Common& common);
Status log(const std::string& path, const Common& common);
Status prune(const std::string& run, const PruneOptions& options, const Common& common);
Status status(const NodeArguments& arguments, const Common& common);
Status clean(const NodeArguments& arguments, const Common& common);
Status examine(const DoctorArguments& arguments, const Common& common);
Status agent(const NodeArguments& arguments, const Common& common);

}  // namespace shardkeep::cli
