#include "commit/shared_folder.h"

#include <thread>

#include "base/text.h"
#include "commit/node_local.h"
#include "native/run.h"
#include "store/visibility.h"

namespace shardkeep {
namespace {

// The generation and the committed steps, as this machine sees them.
std::string listing_of(Store& store, const std::string& run) {
  std::string view = fmt::format("{}:", read_generation(store, run).value_or(Generation()).job);
  for (const native::StepFolder& step : native::list_steps(store, run)) {
    if (step.committed) view += fmt::format("{}{} ", step.step, step.superseded ? "s" : "");
  }
  return view;
}

}  // namespace

// Rank 0 makes the folder and writes a file, which every rank must then see.
void SharedFolderCommit::check_folder(const native::Attempt& attempt, const Phase& phase) {
  Store& store = *job_.store;
  const std::string& folder = job_.options.folder;
  const std::string probe = native::FileName{native::Role::kTemporary, 0, attempt}.in(folder);
  const auto remove_probe = [&] {
    if (job_.domain.leads) ignore_errors([&] { store.remove(probe); });
  };
  try {
    job_.in_each_folder(phase, [&] {
      make_folders(store, folder);
      write_text(store, probe, "", Sync::kNo);
    });
    run_collectively(job_.group, phase, [&] {
      if (comes_into_view(store, folder, [&] { return store.status(probe).has_value(); })) return;
      if (job_.domain.leads)
        fail(Fault::kInvalid, "another program has begun to save to {}", quote(folder));
      fail(Fault::kInvalid,
           "{} is not the folder that rank 0 writes to. Every rank must give the same folder, on "
           "a file system that they share, or pass node_local=True; "
           "a rank that saves alone passes local=True",
           quote(folder));
    });
  } catch (...) {
    remove_probe();
    throw;
  }
  remove_probe();
}

// A network file system may show writes late. One rank of each machine looks, until all see the
// same.
void SharedFolderCommit::await_same_view(const Phase& phase) {
  Store& store = *job_.store;
  Group& group = job_.group;
  const std::string& run = job_.options.folder;
  const bool look = job_.neighbours.place == 0;
  if (group.size() == 1) return;
  const auto start = Clock::now();
  if (agree<Vote>(group, phase, {}, look && may_show_late(store, run)).sum < 2) return;
  while (true) {
    std::string view;
    const auto problem = capture_error([&] { view = look ? listing_of(store, run) : ""; });
    const Seconds waited = Clock::now() - start;
    const bool is_over = on_any_rank(group, phase, waited > kLongestLateness, problem);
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

// An earlier job with node_local=True may have left such an attempt in memory.
bool SharedFolderCommit::commit_sealed(const SaveAttempt& target, const Phase& phase) {
  return NodeLocalCommit(job_).commit_sealed(target, phase);
}

}  // namespace shardkeep
