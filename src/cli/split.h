// Runs a command as one of the ranks that torchrun or Slurm has started.
#pragma once

#include "cli/commands.h"
#include "engine/file_rendezvous.h"

namespace shardkeep::cli {

using SharedWork =
    std::function<Status(const Common& common, const std::shared_ptr<FileRendezvous>& rendezvous)>;

// Without --split, this process works alone. `path` is what `command` is about.
Status with_rendezvous(std::string_view command, const std::string& path, Common common,
                       const SharedWork& work);

}  // namespace shardkeep::cli
