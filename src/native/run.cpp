#include "native/run.h"

#include <algorithm>
#include <atomic>
#include <set>

#include "base/error.h"
#include "base/mutex.h"
#include "base/numbers.h"
#include "base/text.h"
#include "store/requests.h"

namespace shardkeep::native {

std::vector<StepFolder> list_steps(Store& store, const std::string& run) {
  std::vector<StepFolder> steps;
  std::vector<std::string> names = store.list(run);
  std::erase_if(names, [](const std::string& name) { return !parse_step_folder_name(name); });
  Mutex mutex;
  request_each(run, names, [&](const std::string& name) {
    const std::string path = join_path(run, name);
    const auto status = store.status(path);
    if (!status || (!status->is_folder && !status->is_dangling)) return;
    const bool committed = status->is_folder && has_manifest(store, path);
    const bool superseded = committed && store.status(join_path(path, kSupersededName));
    const MutexLock lock(mutex);
    steps.push_back({parse_step_folder_name(name).value_or(0), path, committed, status->is_link,
                     superseded, status->is_dangling});
  });
  std::ranges::sort(steps, {}, &StepFolder::step);
  return steps;
}

std::optional<StepFolder> newest_committed(const std::vector<StepFolder>& steps) {
  const auto found =
      std::find_if(steps.rbegin(), steps.rend(), [](const auto& step) { return step.counts(); });
  return found == steps.rend() ? std::nullopt : std::optional(*found);
}

std::optional<std::string> wrong_folder_name(const std::string& folder,
                                             std::optional<int64_t> holds) {
  const auto named = parse_step_folder_name(file_name_of(folder));
  if (!named || !holds || named == holds) return std::nullopt;
  return fmt::format("{} holds step {}; give the folder its name back, {}", quote(folder), *holds,
                     step_folder_name(*holds));
}

bool has_manifest(Store& store, const std::string& folder) {
  return store.status(join_path(folder, kManifestName)).has_value();
}

bool seems_to_have_lost_manifest(Store& store, const std::string& folder) {
  const std::vector<FileName> files = list_files(store, folder);
  return std::ranges::any_of(files, [](const FileName& f) { return f.role == Role::kIndex; }) &&
         std::ranges::none_of(files, [](const FileName& f) { return f.role > Role::kIndex; });
}

Manifest read_manifest(Store& store, const std::string& folder) {
  constexpr int64_t kLargestManifest = 256 * kMiB;  // A rank takes a few hundred bytes.
  const std::string path = join_path(folder, kManifestName);
  Manifest manifest = decode_manifest(read_text(store, path, kLargestManifest), path);
  if (std::ssize(manifest.ranks) != manifest.world_size) {
    fail(Fault::kDamaged, "{} is damaged: it lists {} of {} ranks", quote(path),
         manifest.ranks.size(), manifest.world_size);
  }
  return manifest;
}

std::unique_ptr<Lock> pin(Store& store, const std::string& folder) {
  // Retention holds its lock only while it removes the manifest.
  return lock_within(store, join_path(folder, kManifestName), Locking::kShared, 10);
}

std::optional<Manifest> find_manifest(Store& store, const std::string& folder) {
  std::optional<Manifest> manifest;
  passes([&] { manifest = read_manifest(store, folder); });
  return manifest;
}

std::optional<Manifest> manifest_if_committed(Store& store, const std::string& folder,
                                              const Attempt& attempt) {
  std::optional<Manifest> manifest = find_manifest(store, folder);
  if (manifest && manifest->attempt != attempt) manifest.reset();
  return manifest;
}

int64_t check_sizes(Store& store, const std::string& folder, const Manifest& manifest) {
  std::set<int> here;
  if (manifest.is_node_local()) {
    for (const FileName& file : list_files(store, folder)) {
      if (file.attempt == manifest.attempt && file.role <= Role::kMeta) here.insert(file.rank);
    }
  }
  std::atomic<int64_t> total = 0;
  const auto expect = [&](const FileName& name, int64_t size) {
    const auto status = store.status(name.in(folder));
    if (!status || status->size != size) {
      fail(Fault::kDamaged, "{} {}", name.text(), status ? "has the wrong size" : "is missing");
    }
    total += size;
  };
  request_each(folder, manifest.ranks, [&](const RankRecord& rank) {
    const FileName meta{Role::kMeta, rank.rank, manifest.attempt};
    if (!rank.host.empty() && !here.contains(rank.rank)) return;
    if (rank.rank == 0) expect({Role::kIndex, 0, manifest.attempt}, rank.index.size);
    expect(meta, rank.values_offset() + rank.values.size);
    for (const DataRecord& file : rank.data) {
      expect({Role::kData, rank.rank, manifest.attempt, file.number}, file.size);
    }
  });
  return total;
}

std::vector<FileName> list_files(Store& store, const std::string& folder) {
  std::vector<FileName> files;
  for (const std::string& name : store.list(folder)) {
    if (const auto file = FileName::parse(name)) files.push_back(*file);
  }
  return files;
}

}  // namespace shardkeep::native
