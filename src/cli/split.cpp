#include "cli/split.h"

#include <array>
#include <cstdlib>

#include "base/text.h"
#include "export/resumable_writer.h"

namespace shardkeep::cli {
namespace {

std::optional<int> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return std::nullopt;
  const auto number = parse_digits(text);
  if (!number || *number > INT32_MAX)
    fail(Fault::kInvalid, "{} is {}, and should be a whole number", variable, quote(text));
  return static_cast<int>(*number);
}

// torchrun's come first, since Slurm may have started it, once for each machine.
RendezvousOptions launched_as() {
  constexpr std::array<std::pair<const char*, const char*>, 3> kVariables = {{
      {"RANK", "WORLD_SIZE"},
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
      {"SLURM_PROCID", "SLURM_NTASKS"},
  }};
  for (const auto& [rank_name, size_name] : kVariables) {
    const auto rank = number_in(rank_name);
    const auto size = number_in(size_name);
    if (!rank || !size) continue;
    if (*rank >= *size)
      fail(Fault::kInvalid, "{} is {}, but {} is {}", rank_name, *rank, size_name, *size);
    return {*rank, *size};
  }
  fail(Fault::kInvalid,
       "--split needs RANK and WORLD_SIZE, or SLURM_PROCID and SLURM_NTASKS. Start it with "
       "`torchrun --no-python` or with `srun`");
}

}  // namespace

Status with_rendezvous(std::string_view command, const std::string& path, Common common,
                       const SharedWork& work) {
  if (!common.split.is_on) return work(common, std::make_shared<FileRendezvous>());
  const std::string whole = common.store->canonical(path);
  RendezvousOptions options = launched_as();
  options.folder = common.split.meeting.empty() ? parent_of(whole) : common.split.meeting;
  options.task = fmt::format("{} {}", command, file_name_of(whole));
  options.timeout = Seconds(static_cast<double>(common.split.timeout));
  options.poll = common.io.poll;
  if (!takes_chunks(options.folder))
    fail(Fault::kInvalid, "the ranks cannot meet at a URL; give a shared folder with --meet");
  common.io.threads = default_threads(std::max(1, number_in("LOCAL_WORLD_SIZE").value_or(1)));

  const auto rendezvous = std::make_shared<FileRendezvous>(common.store, std::move(options));
  common.io = rendezvous->attach(common.io);
  try {
    rendezvous->meet();
    const Status status = work(common, rendezvous);
    // A launcher ends all ranks when one exits with a finding.
    if (std::fflush(stdout) != 0) fail(Fault::kIo, "cannot write the output");
    rendezvous->leave();
    return status;
  } catch (const std::exception& error) {
    rendezvous->leave(error.what());
    throw;
  }
}

}  // namespace shardkeep::cli
