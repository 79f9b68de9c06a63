#include "native/commit.h"

#include "base/error.h"
#include "base/text.h"
#include "native/run.h"
#include "store/requests.h"
#include "store/visibility.h"

namespace shardkeep::native {
namespace {

// In a checkpoint's folder, this marker says that another job is removing the attempt's files.
FileName void_marker_of(const Attempt& attempt) { return {Role::kVoid, 0, attempt}; }

void check_files(Store& store, const std::string& folder, const Manifest& manifest) {
  try {
    const auto is_there = [&] { return passes([&] { check_sizes(store, folder, manifest); }); };
    if (!comes_into_view(store, folder, is_there)) check_sizes(store, folder, manifest);
  } catch (const Error& error) {
    fail(error.fault(),
         "cannot commit {}: {}. Does another program write to, or clean, that folder?",
         quote(folder), error.what());
  }
}

// Removes those of `files` that the checkpoint in `folder` does not use. Their job may be alive and
// about to commit them. Such a job writes its temporary manifest, looks for a void marker, checks
// its files, and only then renames. So it cannot commit once the marker is there and its temporary
// manifest is removed, nor later, when the marker is gone but so are its files.
void remove_uncommitted(Store& store, const std::string& folder, std::vector<FileName> files) {
  std::vector<Attempt> voided;
  for (const FileName& file : files) {
    if (file.role >= Role::kTemporary || std::ranges::count(voided, file.attempt) > 0) continue;
    publish(store, folder, void_marker_of(voided.emplace_back(file.attempt)), "");
  }
  if (!voided.empty()) {
    remove_files(store, folder, [&](const FileName& file) {
      return file.role == Role::kTemporary && std::ranges::count(voided, file.attempt) > 0;
    });
    const Attempt committed = read_manifest(store, folder).attempt;
    store.sync_folder(folder);  // Its committer may have died before that.
    std::erase_if(files, [&](const FileName& file) { return file.attempt == committed; });
  }
  std::ranges::transform(voided, std::back_inserter(files), void_marker_of);
  std::ranges::stable_sort(files, {}, &FileName::role);  // A marker outlasts the data.
  for (const FileName& file : files) store.remove(file.in(folder));
}

}  // namespace

bool commit(Store& store, const std::string& folder, const Manifest& manifest, int rank,
            Replace replace, const std::function<void()>& fence) {
  // Listed before the commit, so that nothing which is written in answer to it is in the list.
  const std::vector<FileName> files = list_files(store, folder);
  std::optional<Attempt> replaced;
  const bool damaged = replace == Replace::kYes && has_manifest(store, folder) &&
                       !passes([&] { replaced = read_manifest(store, folder).attempt; });
  if (fence) check_files(store, folder, manifest);
  // A prune that was cut short may have left this, which would now speak of the new commit.
  const std::string superseded = join_path(folder, kSupersededName);
  if (fence && store.status(superseded) && !has_manifest(store, folder)) {
    store.remove(superseded);
    store.sync_folder(folder);
  }
  store.sync_folder(parent_of(folder));
  const auto fail_overtaken = [&] {
    fail(Fault::kInvalid, "cannot commit {}: another program has begun to save there",
         quote(folder));
  };
  PutOptions how{fence ? parent_of(folder) : folder, rank, manifest.attempt, Sync::kYes, replace};
  how.last_check = [&](const std::string&) {
    if (fence) return fence();
    if (store.status(void_marker_of(manifest.attempt).in(folder))) fail_overtaken();
    check_files(store, folder, manifest);
  };
  bool won = false;
  try {
    won = put(store, join_path(folder, kManifestName), encode_manifest(manifest), how);
  } catch (const Error& error) {
    if (!fence && error.fault() == Fault::kNotFound && store.status(folder)) fail_overtaken();
    throw;
  }
  if (!won) comes_into_view(store, folder, [&] { return has_manifest(store, folder); });
  if (!won && read_manifest(store, folder).attempt != manifest.attempt) {
    fail(Fault::kInvalid, "another program committed a checkpoint to {} in the meantime",
         quote(folder));
  }
  store.sync_folder(folder);
  if (!won) return false;
  std::vector<FileName> spent;
  std::vector<FileName> of_other_jobs;
  for (const FileName& file : files) {
    if (file.attempt == manifest.attempt) {
      if (file.role == Role::kReceipt) spent.push_back(file);
    } else if (file.attempt.job == manifest.attempt.job) {
      if (!is_later(file, manifest.attempt)) spent.push_back(file);
    } else if (file.attempt == replaced) {
      spent.push_back(file);
    } else if (replace == Replace::kNo || damaged) {  // Otherwise they may be the next commit's.
      (fence ? spent : of_other_jobs).push_back(file);
    }
  }
  request_each(folder, spent, [&](const FileName& file) {
    ignore_errors([&] { store.remove(file.in(folder)); });
  });
  ignore_errors([&] { remove_uncommitted(store, folder, of_other_jobs); });
  return true;
}

void remove_leftovers(Store& store, const std::string& folder) {
  ignore_errors([&] {
    std::vector<FileName> files = list_files(store, folder);
    const Attempt committed = read_manifest(store, folder).attempt;
    std::erase_if(files, [&](const FileName& file) { return file.attempt == committed; });
    remove_uncommitted(store, folder, std::move(files));
  });
}

void remove_files(Store& store, const std::string& folder,
                  const std::function<bool(const FileName&)>& doomed) {
  for (const FileName& file : list_files(store, folder)) {
    if (doomed(file)) store.remove(file.in(folder));
  }
  store.remove_folder(folder);
}

void check_destination(Store& store, const std::string& folder, Replace replace,
                       std::string_view how_to_force) {
  const auto status = store.status(folder);
  if (!status) return;
  if (!status->is_folder) {
    fail(Fault::kInvalid, "{} is a file, and a checkpoint is a folder", quote(folder));
  }
  if (!list_steps(store, folder).empty()) {
    fail(Fault::kInvalid, "{} is the folder of a run; give the checkpoint a folder of its own",
         quote(folder));
  }
  if (replace == Replace::kNo && has_manifest(store, folder)) {
    fail(Fault::kInvalid, "{} already holds a checkpoint (it has a {}); pass {} to replace it",
         quote(folder), kManifestName, how_to_force);
  }
}

}  // namespace shardkeep::native
