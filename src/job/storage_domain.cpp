#include "job/storage_domain.h"

#include "base/text.h"
#include "job/setup.h"
#include "native/run.h"
#include "node/slot_header.h"
#include "store/machine.h"

namespace shardkeep {

StorageDomain find_storage_domain(Store& store, const std::string& folder, bool node_local,
                                  Group& group, const Phase& phase) {
  if (!node_local || group.size() == 1) return {group.rank() == 0};
  require_links(group, phase.text);
  const native::Attempt attempt = begin_job(group, phase, [] {});
  const std::string probe =
      native::FileName{native::Role::kTemporary, group.rank(), attempt}.in(folder);
  run_collectively(group, phase, [&] {
    if (store.is_remote(folder)) {
      fail(Fault::kInvalid,
           "{} is on storage that machines share, so node_local=True is not for it", quote(folder));
    }
    ignore_errors([&] {
      make_folders(store, folder);
      write_text(store, probe, "", Sync::kNo);
    });
  });
  int lowest = group.size();
  ignore_errors([&] {
    for (const native::FileName& file : native::list_files(store, folder)) {
      if (file.attempt == attempt) lowest = std::min(lowest, file.rank);
    }
  });
  // A disk that cannot be written can still be restored from.
  const std::string name = lowest < group.size() ? std::to_string(lowest) : "on " + host_name();
  const std::vector<Collapsed> disks = gather_distinct(group, name, phase);
  ignore_errors([&] { store.remove(probe); });
  return {std::ranges::find(disks, name, &Collapsed::bytes)->ranks[0] == group.rank(),
          static_cast<int>(disks.size())};
}

LatestGeneration find_latest_generation(Store& store, const std::string& run, bool look,
                                        Group& group, const Phase& phase) {
  WireWriter out;
  run_collectively(group, phase, [&] {
    const auto found = look ? read_generation(store, run) : std::nullopt;
    if (!found) return;
    out.put(static_cast<int64_t>(found->job));
    out.put(found->number);
    out.put(found->folders);
    for (const native::Attempt& attempt : found->inherited) put_attempt(out, attempt);
  });
  LatestGeneration latest;
  Generation& newest = latest.newest;
  for (const Collapsed& sent : gather_distinct(group, out.take(), phase)) {
    if (sent.bytes.empty()) continue;
    latest.folders += static_cast<int>(sent.ranks.size());
    WireReader in(sent.bytes);
    Generation found{in.get<uint64_t>(), {}, in.get(), in.get<int>()};
    while (!in.done()) found.inherited.push_back(get_attempt(in));
    if (std::pair(found.number, found.job) > std::pair(newest.number, newest.job)) newest = found;
  }
  return latest;
}

}  // namespace shardkeep
