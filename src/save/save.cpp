#include "save/save.h"

#include "commit/by_ranks.h"
#include "commit/strategy.h"
#include "native/commit.h"
#include "native/run.h"
#include "store/machine.h"
#include "store/visibility.h"

namespace shardkeep {

void save(const std::shared_ptr<Store>& store, const std::string& path, Group& group,
          const StateSource& source, Replace replace, IoOptions io, const std::string& guide,
          const std::optional<Coordinates>& coordinates, bool node_local) {
  const Phase phase = "sk.save";
  const Neighbours neighbours = share_cores(group, phase, io);
  // Apart, since GCC 12 destroys a nested aggregate twice if a later initializer throws.
  const StorageDomain domain = find_storage_domain(*store, path, node_local, group, phase);
  const JobContext job{
      store, group, {.folder = path, .node_local = node_local}, neighbours, domain};
  const bool has_one_folder = job.domain.count == 1;
  const native::Attempt attempt = begin_job(group, phase, [&] {
    if (!job.domain.leads) return;
    native::check_destination(*store, path, replace, "overwrite=True");
    // In one folder of many, leftovers may belong to what the others have committed.
    if (has_one_folder) native::remove_leftovers(*store, path);
  });
  check_coordinates(group, phase, guide, coordinates);
  SaveProposal own;
  own.problem = capture_error([&] { own.state = &source(); });
  const SavePlanner::Result agreed = SavePlanner().agree_on(own, group, phase, io);
  make_commit_strategy(job)->check_folder(attempt, phase);

  RankCommit commit{path, attempt, replace, {group.rank()}};
  commit.write = [&] {
    const LocalSavePlan& plan = *agreed.local_plan;
    const std::string values = plan.values_of(*agreed.state);
    native::Payload payload{group.rank(), {}, values, plan.index};
    for (const auto& [number, image] : plan.layout.files) {
      payload.files.push_back({number, image.size(), std::ssize(image.header),
                               Fill(plan.fill_of(image, *agreed.state))});
    }
    make_folders(*store, path);
    native::Manifest receipt{attempt,
                             std::nullopt,
                             group.size(),
                             {native::write_rank(*store, path, attempt, payload, io)}};
    if (!has_one_folder) receipt.ranks[0].host = host_name();
    if (group.rank() == 0) receipt.guide = guide;
    return std::vector{receipt};
  };
  commit.committed = [&](const native::Manifest&) {
    if (!has_one_folder) native::remove_leftovers(*store, path);
  };
  write_and_commit(job, commit, phase);
  if (job.domain.leads || !may_show_late(*store, path)) return;
  comes_into_view(*store, path, [&] { return native::is_committed(*store, path, attempt); });
}

}  // namespace shardkeep
