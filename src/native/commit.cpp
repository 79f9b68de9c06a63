#include "native/commit.h"

#include "base/error.h"
#include "base/text.h"
#include "native/run.h"
#include "store/requests.h"
#include "store/visibility.h"

namespace shardkeep::native {

bool commit(Store& store, const std::string& folder, const Manifest& manifest, int rank,
            Replace replace, const std::function<void()>& fence) {
  // Listed before the commit, so that nothing which is written in answer to it is in the list.
  const std::vector<FileName> files = list_files(store, folder);
  std::optional<Attempt> replaced;
  const bool damaged = replace == Replace::kYes && has_manifest(store, folder) &&
                       !passes([&] { replaced = read_manifest(store, folder).attempt; });
  try {
    const auto is_there = [&] { return passes([&] { check_sizes(store, folder, manifest); }); };
    if (!comes_into_view(store, folder, is_there)) check_sizes(store, folder, manifest);
  } catch (const Error& error) {
    fail(error.fault(),
         "cannot commit {}: {}. Does another program write to, or clean, that folder?",
         quote(folder), error.what());
  }
  // A prune that was cut short may have left this, which would now speak of the new commit.
  const std::string superseded = join_path(folder, kSupersededName);
  if (fence && store.status(superseded) && !has_manifest(store, folder)) {
    store.remove(superseded);
    store.sync_folder(folder);
  }
  store.sync_folder(parent_of(folder));
  PutOptions how{folder, rank, manifest.attempt, Sync::kYes, replace};
  if (fence) {
    how.temporary_folder = parent_of(folder);
    how.last_check = [&](const std::string&) { fence(); };
  }
  const bool won = put(store, join_path(folder, kManifestName), encode_manifest(manifest), how);
  if (!won) comes_into_view(store, folder, [&] { return has_manifest(store, folder); });
  if (!won && read_manifest(store, folder).attempt != manifest.attempt) {
    fail(Fault::kInvalid, "another program committed a checkpoint to {} in the meantime",
         quote(folder));
  }
  store.sync_folder(folder);
  const auto spent = [&](const FileName& file) {
    if (file.attempt == manifest.attempt) return file.role == Role::kReceipt;
    if (file.attempt.job == manifest.attempt.job) return !is_later(file, manifest.attempt);
    // Where commits replace each other, another job's files may be those of the next.
    return replace == Replace::kNo || damaged || file.attempt == replaced;
  };
  std::vector<FileName> doomed;
  if (won) std::ranges::copy_if(files, std::back_inserter(doomed), spent);
  request_each(folder, doomed, [&](const FileName& file) {
    ignore_errors([&] { store.remove(file.in(folder)); });
  });
  return won;
}

void remove_leftovers(Store& store, const std::string& folder) {
  ignore_errors([&] {
    const std::vector<FileName> files = list_files(store, folder);
    const Attempt committed = read_manifest(store, folder).attempt;
    for (const FileName& file : files) {
      if (file.attempt != committed) store.remove(file.in(folder));
    }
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
