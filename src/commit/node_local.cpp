#include "commit/node_local.h"

#include <ranges>

#include "base/text.h"
#include "native/commit.h"
#include "run/quarantine.h"

namespace shardkeep {
namespace {

std::string step_in(const std::string& run, int64_t step) {
  return join_path(run, native::step_folder_name(step));
}

// Makes one folder agree with the others.
void record_step(Store& store, const std::string& folder, const native::Manifest& manifest,
                 bool superseded, int rank) {
  std::optional<native::Attempt> there;
  passes([&] { there = native::read_manifest(store, folder).attempt; });
  const auto is_its = [&](const native::FileName& file) {
    return file.attempt == manifest.attempt;
  };
  if (there != manifest.attempt) {
    // This node took no part in replacing what it has, so nobody has asked for that to go.
    if (there && std::ranges::none_of(native::list_files(store, folder), is_its))
      quarantine(store, folder, QuarantineReason::kSuperseded);
    store.make_folder(folder);
    native::commit(store, folder, manifest, rank,
                   native::has_manifest(store, folder) ? Replace::kYes : Replace::kNo, [] {});
  }
  const std::string mark = join_path(folder, native::kSupersededName);
  if (!superseded || store.status(mark)) return;
  write_text(store, mark, "", Sync::kYes);
  store.sync_folder(folder);
}

std::string record_and_prune(Store& store, const std::string& run, int rank,
                             const Retention& retention,
                             const std::vector<native::Manifest>& manifests) {
  SaveAttempt last{run};
  for (const native::Manifest& manifest : manifests) {
    last = {run, manifest.attempt, manifest.step.value_or(0)};
    try {
      record_step(store, last.folder(), manifest, false, rank);
      record_commit(store, run, manifest);
    } catch (const Error& error) {
      fail(error.fault(), "step {} may not be saved: {}", last.step, error.what());
    }
  }
  return prune(store, last, retention);
}

}  // namespace

void Committer::expect(std::shared_ptr<PersistFuture> future) {
  if (domain_.is_one_of_many()) futures_.push_back(std::move(future));
}

bool Committer::is_due() const {
  const bool is_busy = work_.valid() && work_.wait_for(Seconds(0)) != std::future_status::ready;
  return !is_busy && !futures_.empty() && futures_.front()->is_settled();
}

bool Committer::has_failed() {
  return work_.valid() && work_.wait_for(Seconds(0)) == std::future_status::ready &&
         capture_error([&] { work_.get(); });
}

void Committer::await() {
  if (!work_.valid()) return;
  const Seconds timeout = options_.policy.timeout;
  for (const auto began = Clock::now();
       work_.wait_for(Seconds(0.05)) != std::future_status::ready;) {
    options_.io.check();
    if (Clock::now() - began < timeout) continue;
    fail(Fault::kTimeout, "a commit to {} has not ended after {:g} s", quote(options_.folder),
         timeout.count());
  }
  const std::string notice = std::exchange(work_, {}).get();
  if (!notice.empty()) options_.log(Level::kWarning, "older steps could not be deleted: " + notice);
}

std::vector<StepState> Committer::start(int64_t first, int64_t last, const Generation& generation,
                                        const std::string& phase) {
  const std::string& run = options_.folder;
  const auto list = [&] {
    await();
    StepFolders folders = step_folders(*store_, run);
    std::erase_if(folders, [&](const auto& one) { return one.first < first || one.first > last; });
    return folders;
  };
  std::vector<StepState> step_states =
      survey_steps(*store_, domain_.leads, list, generation, group_, phase).step_states;
  std::erase_if(step_states, [&](const StepState& one) {
    return !one.lacking.empty() || one.superseded || !generation.admits(one.attempt);
  });
  std::vector<native::Manifest> manifests;
  for (const StepState& step_state : step_states) {
    if (!step_state.is_known_to_all)
      manifests.push_back(
          manifest_of(step_state, *store_, step_in(run, step_state.step), group_, phase));
  }
  if (!domain_.leads || manifests.empty()) return step_states;
  // Nothing joins the thread, since storage may hang.
  std::packaged_task<std::string()> task([store = store_, run, rank = group_.rank(),
                                          retention = options_.policy.retention,
                                          manifests = std::move(manifests)] {
    return record_and_prune(*store, run, rank, retention, manifests);
  });
  work_ = task.get_future();
  std::thread(std::move(task)).detach();
  return step_states;
}

// Drops the tickets up to `last`. Returns those of their steps that have failed on no rank.
std::vector<int64_t> Committer::take_sealed(int64_t last, const std::string& phase) {
  std::vector<int64_t> steps;
  std::erase_if(futures_, [&](const std::shared_ptr<PersistFuture>& future) {
    if (future->step() > last) return false;
    if (const auto result = future->result(); result && !result->failure)
      steps.push_back(future->step());
    return true;
  });
  WireWriter out;
  out.put_list(steps);
  for (const Collapsed& sent : gather_distinct(group_, out.take(), phase)) {
    const auto theirs = WireReader(sent.bytes).get_list<std::vector<int64_t>>();
    std::erase_if(steps, [&](int64_t step) { return std::ranges::count(theirs, step) == 0; });
  }
  return steps;
}

void Committer::advance(const Generation& generation, const std::string& phase) {
  const auto unsettled = std::ranges::find_if_not(futures_, &PersistFuture::is_settled);
  const int64_t own = unsettled == futures_.end() ? INT64_MAX : (*unsettled)->step() - 1;
  const int64_t last = -highest_of(group_, -own, phase);
  const std::vector<StepState> whole =
      start(futures_.empty() ? INT64_MAX : futures_.front()->step(), last, generation, phase);
  for (const int64_t step : take_sealed(last, phase)) {
    if (std::ranges::find(whole, step, &StepState::step) != whole.end()) continue;
    fail(Fault::kIo,
         "step {} was not saved: every rank had written its part, but some files have since gone "
         "from a node-local folder, or changed in size",
         step);
  }
}

void Committer::finish(const Generation& generation, const std::string& phase) {
  if (!domain_.is_one_of_many()) return;
  advance(generation, phase);
  run_collectively(group_, phase, [&] { await(); });
}

bool Committer::commit(const SaveAttempt& target, const std::string& phase) {
  const bool is_complete = !start(target.step, target.step, {0, {target.attempt}}, phase).empty();
  run_collectively(group_, phase, [&] { await(); });
  return is_complete;
}

Reconciled Committer::reconcile(const Generation& generation, const std::string& phase) {
  if (!options_.node_local) return {};
  futures_.clear();  // Their generation ends here.
  std::map<int64_t, std::string> lacks;
  const std::string& run = options_.folder;
  const Survey survey = survey_steps(
      *store_, domain_.leads, [&] { return step_folders(*store_, run); }, generation, group_,
      phase);
  bool has_later = false;
  for (const StepState& step_state : std::views::reverse(survey.step_states)) {
    const bool is_complete = step_state.lacking.empty();
    // Retention may have been taking it.
    const bool spreads = !step_state.is_known_to_all && (is_complete || !has_later);
    has_later = has_later || (is_complete && !step_state.superseded);
    if (is_complete && !spreads) continue;
    const std::string folder = step_in(run, step_state.step);
    const native::Manifest manifest = manifest_of(step_state, *store_, folder, group_, phase);
    if (!is_complete) lacks[step_state.step] = describe_lack(step_state, manifest);
    const auto problem = capture_error([&] {
      if (spreads && domain_.leads)
        record_step(*store_, folder, manifest, step_state.superseded, group_.rank());
    });
    const auto failure = capture_error([&] { agree(group_, phase, problem); });
    if (failure && failure->fault() != Fault::kDamaged) throw Error(*failure);
    if (failure) lacks[step_state.step] = failure->what();
  }
  return {std::move(lacks), survey.undecided, !survey.step_states.empty()};
}

}  // namespace shardkeep
