#include "run/retention.h"

#include "base/text.h"
#include "native/commit.h"
#include "run/events.h"
#include "run/quarantine.h"
#include "store/requests.h"
#include "store/retrying.h"

namespace shardkeep {
namespace {

using native::FileName;

// Returns why a step was kept for want of an answer from storage, if one was.
std::string delete_unkept(Store& store, const SaveAttempt& committed, const Retention& retention) {
  const Pruner pruner(store, committed.run);
  check_admitted(store, committed);
  std::string doubt;
  for (const RetentionDecision& decision : rule(store, committed.run, retention)) {
    // A rollback persists the step that it goes back to while the later ones still count.
    if (decision.step.step >= committed.step) continue;
    if (decision.is_in_doubt && doubt.empty()) doubt = decision.reason;
    try {
      if (decision.stays || !pruner.remove(decision.step, committed.attempt)) continue;
    } catch (const Error& error) {
      if (error.fault() != Fault::kNotFound) throw;
      continue;  // Another process has deleted it.
    }
    record_event(store, committed.run,
                 {EventKind::kDelete, decision.step.step,
                  fmt::format("deleted: {} ({})", decision.reason, retention.text())});
  }
  return doubt;
}

}  // namespace

Pruner::Pruner(Store& store, std::string run)
    : store_(store), run_(std::move(run)), generation_(read_generation(store, run_)) {}

// It is called after the files are listed, so that none of a later generation is among them.
void Pruner::check_generation() const {
  if (read_generation(store_, run_) != generation_) {
    fail(Fault::kDisplaced, "a job has restored from {} meanwhile", quote(run_));
  }
}

bool Pruner::may_commit(const native::Attempt& attempt) const {
  return generation_ && generation_->admits(attempt);
}

bool Pruner::remove(const native::StepFolder& step,
                    const std::optional<native::Attempt>& last) const {
  const std::string& folder = step.path;
  const std::vector<FileName> files = native::list_files(store_, folder);
  const std::string manifest = join_path(folder, native::kManifestName);
  std::optional<native::Attempt> committed;
  if (store_.status(manifest)) {
    const auto lock = store_.try_lock(manifest, Locking::kExclusive);
    if (!lock || !step.committed) return false;
    // A live job may have quarantined a superseded step, and committed another in its place.
    if (step.superseded && native::parse_step_folder_name(file_name_of(folder)) &&
        !store_.status(join_path(folder, native::kSupersededName))) {
      return false;
    }
    passes([&] { committed = native::read_manifest(store_, folder).attempt; });
    check_generation();
    store_.remove(manifest);
  } else {
    check_generation();
  }
  // The manifest goes first, and durably, so that no crash leaves a commit without its files.
  store_.sync_folder(folder);
  request_each(folder, files, [&](const FileName& file) {
    const bool spared =
        last ? native::is_later(file, *last)
             : may_commit(file.attempt) && generation_ && file.attempt.job != generation_->job;
    if (!spared || file.attempt == committed) store_.remove(file.in(folder));
  });
  store_.remove(join_path(folder, native::kSupersededName));
  store_.remove_folder(folder);
  return true;
}

void Pruner::tidy(const std::string& folder) const {
  const std::vector<FileName> files = native::list_files(store_, folder);
  const auto is_transient = [](const FileName& file) { return file.role > native::Role::kIndex; };
  if (std::ranges::all_of(files, [&](const FileName& file) {
        return file.attempt == files[0].attempt && !is_transient(file);
      })) {
    return;
  }
  check_generation();
  const native::Attempt committed = native::read_manifest(store_, folder).attempt;
  store_.sync_folder(folder);  // Its committer may have died before that.
  for (const FileName& file : files) {
    if (!may_commit(file.attempt) && (file.attempt != committed || is_transient(file))) {
      store_.remove(file.in(folder));
    }
  }
}

void Pruner::sweep(const Generation& dead) const {
  for (const native::StepFolder& step : native::list_steps(store_, run_)) {
    if (step.is_link) continue;
    if (step.committed) {
      ignore_errors([&] { tidy(step.path); });
    } else if (!native::seems_to_have_lost_manifest(store_, step.path)) {
      const std::vector<FileName> files = native::list_files(store_, step.path);
      // An inherited attempt may be about to use the folder, even if it is empty now.
      bool removed = false;
      for (const FileName& file : files) {
        if (!dead.admits(file.attempt) || may_commit(file.attempt)) continue;
        store_.remove(file.in(step.path));
        removed = true;
      }
      if (removed) store_.remove_folder(step.path);
    }
  }
}

void prune_non_finite(Store& store, const std::string& run, const Retention& retention) {
  if (!retention.has_rule()) return;
  const Pruner pruner(store, run);
  std::vector<native::StepFolder> steps = native::list_steps(store, run);
  for (const QuarantinedStep& quarantined : list_quarantined(store, run)) {
    const bool is_link = store.status(quarantined.path).value_or(FileStatus()).is_link;
    steps.push_back({quarantined.step, quarantined.path, true, is_link,
                     quarantined.why == QuarantineReason::kSuperseded});
  }
  for (const native::StepFolder& step : steps) {
    if (!step.superseded || step.is_link ||
        (retention.keep_every && step.step % *retention.keep_every == 0))
      continue;
    const auto manifest = native::find_manifest(store, step.path);
    if (!manifest || manifest->non_finite.empty() || !pruner.remove(step, std::nullopt)) continue;
    record_event(store, run,
                 {EventKind::kDelete, step.step, "deleted: not finite, and left behind before"});
  }
}

std::string prune(Store& store, const SaveAttempt& committed, const Retention& retention) {
  const RetryScope briefly(Seconds(1));  // The next save waits for this.
  try {
    return delete_unkept(store, committed, retention);
  } catch (const Error& error) {
    if (error.fault() == Fault::kCancelled) throw;
    if (error.fault() == Fault::kDisplaced) return "";
    record_event(store, committed.run,
                 {EventKind::kFailure, committed.step,
                  fmt::format("older steps could not be deleted: {}", error.what())});
    return error.what();
  }
}

}  // namespace shardkeep
