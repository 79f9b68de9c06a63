#include "cli/split.h"

#include "base/text.h"
#include "export/resumable_writer.h"
#include "store/launcher.h"

namespace shardkeep::cli {
namespace {

Launch launched_as() {
  if (const auto launch = find_launch()) return *launch;
  fail(Fault::kInvalid,
       "--split needs RANK and WORLD_SIZE, or SLURM_PROCID and SLURM_NTASKS. Start it with "
       "`torchrun --no-python` or with `srun`");
}

}  // namespace

Status with_rendezvous(std::string_view command, const std::string& path, Common common,
                       const SharedWork& work) {
  if (!common.split.is_on) return work(common, std::make_shared<FileRendezvous>());
  const std::string whole = common.store->canonical(path);
  const Launch launch = launched_as();
  RendezvousOptions options{launch.rank, launch.size};
  options.folder = common.split.meeting.empty() ? parent_of(whole) : common.split.meeting;
  options.task = fmt::format("{} {}", command, file_name_of(whole));
  options.timeout = Seconds(static_cast<double>(common.split.timeout));
  options.poll = common.io.poll;
  if (!takes_chunks(options.folder))
    fail(Fault::kInvalid, "the ranks cannot meet at a URL; give a shared folder with --meet");
  common.io.threads = default_threads(launch.local_size);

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
