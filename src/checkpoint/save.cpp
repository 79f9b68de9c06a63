#include "checkpoint/save.h"

#include "checkpoint/job.h"
#include "checkpoint/peers/disk.h"
#include "formats/native/commit.h"
#include "formats/native/run.h"
#include "run/persist.h"
#include "store/machine.h"
#include "store/visibility.h"

namespace shardkeep {

void save(const std::shared_ptr<Store>& store, const std::string& path, Group& group,
          const StateSource& source, Replace replace, Engine engine, const std::string& guide,
          const std::optional<Coordinates>& coordinates, bool node_local) {
  const std::string phase = "sk.save";
  const Disk disk = find_disk(*store, path, node_local, group, phase);
  const native::Attempt attempt = begin_job(group, phase, [&] {
    if (!disk.leads) return;
    native::check_destination(*store, path, replace, "overwrite=True");
    // In one folder of many, they may belong to what the others have committed.
    if (!disk.is_one_of_many()) native::remove_leftovers(*store, path);
  });
  check_stations(group, phase, guide, coordinates);
  share_cores(group, phase, engine);
  const Agreement::Result agreed = Agreement().reach(group, phase, source, engine);

  native::Manifest manifest{attempt, std::nullopt, group.size(), {}};
  try {
    if (!node_local) check_shared_folder(*store, path, attempt, group, phase);
    together(group, phase, [&] {
      const Blueprint* blueprint = agreed.blueprint.get();
      const State* state = agreed.state;
      const std::string values = blueprint->values_of(*state);
      native::Payload payload{group.rank(), {}, values, blueprint->index};
      for (const auto& [number, image] : blueprint->layout.files) {
        payload.files.push_back({number, image.size(), std::ssize(image.header),
                                 Fill(blueprint->fill_of(image, *state))});
      }
      make_folders(*store, path);
      manifest.ranks = {native::write_rank(*store, path, attempt, payload, engine)};
      if (disk.is_one_of_many()) manifest.ranks[0].host = host_name();
    });
  } catch (...) {
    // Rank 0 cannot commit without this rank's record, which it now never gets.
    discard_own_files(*store, path, attempt, group.rank());
    throw;
  }
  const auto receipts = gather_distinct(group, native::encode_manifest(manifest), phase);
  together(group, phase, [&] {
    if (!disk.leads) return;
    manifest.ranks.clear();
    manifest.guide = guide;
    for (const Collapsed& receipt : receipts) {
      manifest.ranks.push_back(native::decode_manifest(receipt.bytes, "a receipt").ranks.at(0));
    }
    native::commit(*store, path, manifest, group.rank(), replace);
    if (disk.is_one_of_many()) native::remove_leftovers(*store, path);
  });
  if (disk.leads || !may_show_late(*store, path)) return;
  comes_into_view(*store, path, [&] { return native::is_committed(*store, path, attempt); });
}

}  // namespace shardkeep
