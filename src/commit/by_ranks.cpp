#include "commit/by_ranks.h"

#include "native/commit.h"
#include "staging/inventory.h"

namespace shardkeep {

void write_and_commit(const JobContext& job, const RankCommit& commit, const Phase& phase) {
  WireWriter own;
  try {
    run_collectively(job.group, phase, [&] {
      for (const native::Manifest& receipt : commit.write())
        own.put_text(native::encode_manifest(receipt));
    });
  } catch (...) {
    // Safe even if only this rank has failed: nobody can commit without its receipts.
    for (const int rank : commit.ranks)
      discard_own_files(*job.store, commit.folder, commit.attempt, rank);
    throw;
  }
  const std::vector<Collapsed> receipts = gather_distinct(job.group, own.take(), phase);
  job.in_each_folder(phase, [&] {
    const native::Manifest manifest = join_sent_receipts(receipts);
    native::commit(*job.store, commit.folder, manifest, job.group.rank(), commit.replace,
                   commit.fence);
    commit.committed(manifest);
  });
}

}  // namespace shardkeep
