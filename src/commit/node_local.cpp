#include "commit/node_local.h"

#include <ranges>

#include "base/text.h"
#include "native/commit.h"
#include "run/quarantine.h"

namespace shardkeep {
namespace {

// Gives one folder the manifest of a step, and its mark if it is superseded.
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

void NodeLocalCommit::track(const std::shared_ptr<PersistFuture>& save) {
  if (!agents_commit()) saves_.push_back(save);
}

bool NodeLocalCommit::is_commit_due() const {
  const bool is_busy = work_.valid() && work_.wait_for(Seconds(0)) != std::future_status::ready;
  return !is_busy && !saves_.empty() && saves_.front()->is_settled();
}

bool NodeLocalCommit::has_failed() {
  return work_.valid() && work_.wait_for(Seconds(0)) == std::future_status::ready &&
         capture_error([&] { work_.get(); });
}

void NodeLocalCommit::await() {
  if (!work_.valid()) return;
  const Seconds timeout = job_.options.policy.timeout;
  for (const auto began = Clock::now();
       work_.wait_for(Seconds(0.05)) != std::future_status::ready;) {
    job_.options.io.check();
    if (Clock::now() - began < timeout) continue;
    fail(Fault::kTimeout, "a commit to {} has not ended after {:g} s", quote(job_.options.folder),
         timeout.count());
  }
  const std::string notice = std::exchange(work_, {}).get();
  if (!notice.empty())
    job_.options.log(Level::kWarning, "older steps could not be deleted: " + notice);
}

// Starts to commit the complete steps from `first` to `last`, and returns them.
std::vector<StepState> NodeLocalCommit::commit_steps(int64_t first, int64_t last,
                                                     const Generation& generation,
                                                     const Phase& phase) {
  const std::string& run = job_.options.folder;
  const auto list = [&] {
    await();
    StepFolders folders = step_folders(*job_.store, run);
    std::erase_if(folders, [&](const auto& one) { return one.first < first || one.first > last; });
    return folders;
  };
  std::vector<StepState> step_states =
      survey_steps(*job_.store, job_.domain.leads, list, generation, job_.group, phase).step_states;
  std::erase_if(step_states, [&](const StepState& one) {
    return !one.lacking.empty() || one.superseded || !generation.admits(one.attempt);
  });
  std::vector<native::Manifest> manifests;
  for (const StepState& step_state : step_states) {
    if (!step_state.is_known_to_all)
      manifests.push_back(
          manifest_of(step_state, *job_.store, job_.folder_of(step_state.step), job_.group, phase));
  }
  if (!job_.domain.leads || manifests.empty()) return step_states;
  // Nothing joins the thread, since storage may hang.
  std::packaged_task<std::string()> task([store = job_.store, run, rank = job_.group.rank(),
                                          retention = job_.options.policy.retention,
                                          manifests = std::move(manifests)] {
    return record_and_prune(*store, run, rank, retention, manifests);
  });
  work_ = task.get_future();
  std::thread(std::move(task)).detach();
  return step_states;
}

// Forgets the saves up to step `last`. Returns those of their steps that have failed on no rank.
std::vector<int64_t> NodeLocalCommit::take_sealed(int64_t last, const Phase& phase) {
  std::vector<int64_t> steps;
  std::erase_if(saves_, [&](const std::shared_ptr<PersistFuture>& future) {
    if (future->step() > last) return false;
    if (const auto result = future->result(); result && !result->failure)
      steps.push_back(future->step());
    return true;
  });
  WireWriter out;
  out.put_list(steps);
  for (const Collapsed& sent : gather_distinct(job_.group, out.take(), phase)) {
    const auto theirs = WireReader(sent.bytes).get_list<std::vector<int64_t>>();
    std::erase_if(steps, [&](int64_t step) { return std::ranges::count(theirs, step) == 0; });
  }
  return steps;
}

void NodeLocalCommit::start_commits(const Generation& generation, const Phase& phase) {
  const auto unsettled = std::ranges::find_if_not(saves_, &PersistFuture::is_settled);
  const int64_t own = unsettled == saves_.end() ? INT64_MAX : (*unsettled)->step() - 1;
  const int64_t last = -highest_of(job_.group, -own, phase);
  const std::vector<StepState> complete =
      commit_steps(saves_.empty() ? INT64_MAX : saves_.front()->step(), last, generation, phase);
  for (const int64_t step : take_sealed(last, phase)) {
    if (std::ranges::find(complete, step, &StepState::step) != complete.end()) continue;
    fail(Fault::kIo,
         "step {} was not saved: every rank had written its part, but some files have since gone "
         "from a node-local folder, or changed in size",
         step);
  }
}

void NodeLocalCommit::finish_commits(const Generation& generation, const Phase& phase) {
  if (agents_commit()) return;
  start_commits(generation, phase);
  run_collectively(job_.group, phase, [&] { await(); });
}

bool NodeLocalCommit::commit_sealed(const SaveAttempt& target, const Phase& phase) {
  const bool is_complete =
      !commit_steps(target.step, target.step, {0, {target.attempt}}, phase).empty();
  run_collectively(job_.group, phase, [&] { await(); });
  return is_complete;
}

Reconciled NodeLocalCommit::reconcile(const Generation& generation, const Phase& phase) {
  saves_.clear();  // Their generation ends here.
  std::map<int64_t, std::string> missing_files;
  const std::string& run = job_.options.folder;
  const Survey survey = survey_steps(
      *job_.store, job_.domain.leads, [&] { return step_folders(*job_.store, run); }, generation,
      job_.group, phase);
  bool has_later = false;
  for (const StepState& step_state : std::views::reverse(survey.step_states)) {
    const bool is_complete = step_state.lacking.empty();
    // An incomplete step below a complete one may be one that retention was deleting.
    const bool spreads = !step_state.is_known_to_all && (is_complete || !has_later);
    has_later = has_later || (is_complete && !step_state.superseded);
    if (is_complete && !spreads) continue;
    const std::string folder = job_.folder_of(step_state.step);
    const native::Manifest manifest =
        manifest_of(step_state, *job_.store, folder, job_.group, phase);
    if (!is_complete) missing_files[step_state.step] = describe_lack(step_state, manifest);
    const auto problem = capture_error([&] {
      if (spreads && job_.domain.leads)
        record_step(*job_.store, folder, manifest, step_state.superseded, job_.group.rank());
    });
    const auto failure = capture_error([&] { agree(job_.group, phase, problem); });
    if (failure && failure->fault() != Fault::kDamaged) throw Error(*failure);
    if (failure) missing_files[step_state.step] = failure->what();
  }
  return {std::move(missing_files), survey.undecided, !survey.step_states.empty()};
}

}  // namespace shardkeep
