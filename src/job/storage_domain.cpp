#include "job/storage_domain.h"

#include "base/text.h"
#include "job/setup.h"
#include "native/run.h"
#include "node/slot_header.h"
#include "store/machine.h"
#include "store/visibility.h"

namespace shardkeep {
namespace {

std::string view_of(Store& store, const std::string& run) {
  std::string view = fmt::format("{}:", read_generation(store, run).value_or(Generation()).job);
  for (const native::StepFolder& step : native::list_steps(store, run)) {
    if (step.committed) view += fmt::format("{}{} ", step.step, step.superseded ? "s" : "");
  }
  return view;
}

}  // namespace

StorageDomain find_storage_domain(Store& store, const std::string& folder, bool node_local,
                                  Group& group, const std::string& phase) {
  if (!node_local || group.size() == 1) return {group.rank() == 0};
  require_links(group, phase);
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
                                        Group& group, const std::string& phase) {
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

void check_shared_folder(Store& store, const std::string& folder, const native::Attempt& attempt,
                         Group& group, const std::string& phase) {
  const std::string probe = native::FileName{native::Role::kTemporary, 0, attempt}.in(folder);
  const auto problem = capture_error([&] {
    run_collectively(group, phase, [&] {
      if (group.rank() != 0) return;
      make_folders(store, folder);
      write_text(store, probe, "", Sync::kNo);
    });
    run_collectively(group, phase, [&] {
      if (comes_into_view(store, folder, [&] { return store.status(probe).has_value(); })) return;
      fail(Fault::kInvalid,
           "{} is not the folder that rank 0 writes to. Every rank must give the same folder, on "
           "a file system that they share, or pass node_local=True; "
           "a rank that saves alone passes local=True",
           quote(folder));
    });
  });
  if (group.rank() == 0) ignore_errors([&] { store.remove(probe); });
  if (problem) throw Error(*problem);
}

void align_views(Store& store, const std::string& run, bool look, Group& group,
                 const std::string& phase) {
  if (group.size() == 1) return;
  const auto start = Clock::now();
  if (agree(group, phase, std::nullopt, {look && may_show_late(store, run)})[0] < 2) return;
  while (true) {
    std::string view;
    const auto problem = capture_error([&] { view = look ? view_of(store, run) : ""; });
    const Seconds waited = Clock::now() - start;
    const bool is_over = agree(group, phase, problem, {waited > kLongestLateness})[0] != 0;
    std::vector<Collapsed> views = gather_distinct(group, view, phase);
    std::erase_if(views, [](const Collapsed& one) { return one.bytes.empty(); });
    if (views.size() < 2) return;
    if (is_over) {
      fail(Fault::kInvalid,
           "after {:g} s, {} and {} still see different steps in {}. Every rank must give the same "
           "folder, on a file system that they share",
           kLongestLateness.count(), format_ranks(views[0].ranks), format_ranks(views[1].ranks),
           quote(run));
    }
    std::this_thread::sleep_for(std::min(waited / 8, Seconds(1)));
  }
}

}  // namespace shardkeep
