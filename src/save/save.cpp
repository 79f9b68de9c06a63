#include "save/save.h"

#include "job/setup.h"
#include "job/storage_domain.h"
#include "native/commit.h"
#include "native/run.h"
#include "run/persist.h"
#include "store/machine.h"
#include "store/visibility.h"

namespace shardkeep {

void save(const std::shared_ptr<Store>& store, const std::string& path, Group& group,
          const StateSource& source, Replace replace, IoOptions io, const std::string& guide,
          const std::optional<Coordinates>& coordinates, bool node_local) {
  const std::string phase = "sk.save";
  const StorageDomain domain = find_storage_domain(*store, path, node_local, group, phase);
  const native::Attempt attempt = begin_job(group, phase, [&] {
    if (!domain.leads) return;
    native::check_destination(*store, path, replace, "overwrite=True");
    // In one folder of many, they may belong to what the others have committed.
    if (!domain.is_one_of_many()) native::remove_leftovers(*store, path);
  });
  check_coordinates(group, phase, guide, coordinates);
  share_cores(group, phase, io);
  const SavePlanner::Result agreed = SavePlanner().reach(group, phase, source, io);

  native::Manifest manifest{attempt, std::nullopt, group.size(), {}};
  try {
    if (!node_local) check_shared_folder(*store, path, attempt, group, phase);
    run_collectively(group, phase, [&] {
      const LocalSavePlan* local_plan = agreed.local_plan.get();
      const State* state = agreed.state;
      const std::string values = local_plan->values_of(*state);
      native::Payload payload{group.rank(), {}, values, local_plan->index};
      for (const auto& [number, image] : local_plan->layout.files) {
        payload.files.push_back({number, image.size(), std::ssize(image.header),
                                 Fill(local_plan->fill_of(image, *state))});
      }
      make_folders(*store, path);
      manifest.ranks = {native::write_rank(*store, path, attempt, payload, io)};
      if (domain.is_one_of_many()) manifest.ranks[0].host = host_name();
    });
  } catch (...) {
    // Rank 0 cannot commit without this rank's record, which it now never gets.
    discard_own_files(*store, path, attempt, group.rank());
    throw;
  }
  const auto receipts = gather_distinct(group, native::encode_manifest(manifest), phase);
  run_collectively(group, phase, [&] {
    if (!domain.leads) return;
    manifest.ranks.clear();
    manifest.guide = guide;
    for (const Collapsed& receipt : receipts) {
      manifest.ranks.push_back(native::decode_manifest(receipt.bytes, "a receipt").ranks.at(0));
    }
    native::commit(*store, path, manifest, group.rank(), replace);
    if (domain.is_one_of_many()) native::remove_leftovers(*store, path);
  });
  if (domain.leads || !may_show_late(*store, path)) return;
  comes_into_view(*store, path, [&] { return native::is_committed(*store, path, attempt); });
}

}  // namespace shardkeep
