#include "doctor/machine_checks.h"

#include "base/text.h"
#include "engine/scratch.h"
#include "node/room.h"
#include "store/machine.h"

namespace shardkeep::doctor {
namespace {

void try_shared_memory(const std::string& folder) {
  const auto joined = SharedFolder::join(
      join_path(folder, fmt::format("{}doctor-{}", kScratchPrefix, random_word())));
  const auto problem = capture_error([&] { joined->create("trial", kMiB)->map(); });
  joined->dissolve([](const std::string&) { return false; });
  if (problem) throw Error(*problem);
}

Finding shared_memory_finding(const std::string& folder, const Room& room) {
  const auto finding = [](Severity severity, std::string found, std::string advice = "") {
    return Finding{"shared memory", severity, std::move(found), std::move(advice)};
  };
  if (const std::string type = mount_of(folder).type; type != "tmpfs") {
    return finding(Severity::kWarning,
                   fmt::format("{} is on {}, and not in memory", quote(folder), type),
                   "Snapshots would wait for that storage. Name a tmpfs with shared_memory=");
  }
  const Space space = space_of(folder);
  const int64_t usable = std::min(room.shared_memory(), room.memory());
  const std::string found = fmt::format(
      "{} has {} free, which holds two snapshots of a state of up to {} on this machine",
      quote(folder), format_bytes(std::min(space.free, memory_space().total)),
      format_bytes(usable / 2));
  const int64_t shared = room.shared_memory();
  if (shared >= room.memory() / 4) return finding(Severity::kOk, found);
  return finding(
      shared < kGiB ? Severity::kProblem : Severity::kWarning, found,
      space.free < space.total / 2
          ? "Free what is there; `shardkeep clean` frees the snapshots of dead jobs"
          : "A larger state gets no rescue after a crash. Give Docker a larger --shm-size, or a "
            "Kubernetes pod an emptyDir with medium: Memory there; on a host, remount it with "
            "size=");
}

Finding memory_finding(const Room& room) {
  const Space space = memory_space();
  Finding finding{"memory", Severity::kOk,
                  fmt::format("this job may use {}, of which {} is free for training and snapshots",
                              format_bytes(space.total), format_bytes(space.free))};
  if (room.memory() >= kGiB) return finding;
  finding.severity = Severity::kWarning;
  finding.advice =
      "Snapshots count against that limit. Add twice the state's size to the container's memory, "
      "or to Slurm's --mem";
  return finding;
}

void check_limits(int ranks, const Note& note) {
  const Limits limits = process_limits();
  bool is_fine = true;
  const auto object = [&](Severity severity, std::string found, std::string advice) {
    note({"limits", severity, std::move(found), std::move(advice)});
    is_fine = false;
  };
  // The ranks' group has a socket for each other rank, and so has that of the replicas.
  const int64_t files = 512 + (int64_t{2} * ranks);
  if (limits.open_files < files) {
    object(limits.open_files < 64 + ranks ? Severity::kProblem : Severity::kWarning,
           fmt::format("a process may have {} files open, and a job of {} may need {}",
                       limits.open_files, count_of(ranks, "rank"), files),
           fmt::format("Raise it with `ulimit -n {}`", round_up(2 * files, 1024)));
  }
  if (limits.file_size != INT64_MAX) {
    object(limits.file_size < kGiB ? Severity::kProblem : Severity::kWarning,
           fmt::format("no file may be larger than {}, and so neither may a rank's part of a "
                       "checkpoint",
                       format_bytes(limits.file_size)),
           "Lift that with `ulimit -f unlimited`");
  }
  if (limits.address_space != INT64_MAX) {
    object(Severity::kWarning,
           fmt::format("a process may map {}, and the agent maps the snapshots of all local ranks",
                       format_bytes(limits.address_space)),
           "Lift that with `ulimit -v unlimited`");
  }
  if (!is_fine) return;
  note({"limits", Severity::kOk,
        fmt::format("{} open files, files of any size, and {} of locked memory", limits.open_files,
                    limits.locked_memory == INT64_MAX ? "any amount"
                                                      : format_bytes(limits.locked_memory))});
}

}  // namespace

bool check_machine(const std::string& shared_memory, int ranks, const Note& note) {
  const Room room(shared_memory, 1);
  const auto problem = capture_error([&] { try_shared_memory(shared_memory); });
  note(problem
           ? Finding{"shared memory", Severity::kProblem, problem->what(),
                     "Mount a tmpfs there that you can write to, or name one with shared_memory="}
           : shared_memory_finding(shared_memory, room));
  note(memory_finding(room));
  check_limits(ranks, note);
  return !problem;
}

}  // namespace shardkeep::doctor
