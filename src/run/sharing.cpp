#include "run/sharing.h"

#include <cstring>
#include <ranges>

#include "native/run.h"
#include "plan/index.h"
#include "store/retrying.h"
#include "store/url.h"

namespace shardkeep {
namespace {

struct Original {
  native::FileName name;
  std::string folder;
  native::DataRecord record;
  bool is_checked = false;
};

struct Originals {
  std::vector<Original> files;  // Of the newest steps, newest first.
  // The step that will stay beside the new one, and its frozen files.
  std::string other_folder;
  std::vector<native::FileName> others;
};

void add_originals(Store& store, const std::string& folder, uint64_t job, Originals& originals) {
  const auto manifest = native::find_manifest(store, folder);
  if (!manifest) return;
  for (const native::RankRecord& rank : manifest->ranks) {
    for (const native::DataRecord& file : rank.data) {
      if (file.number < kFirstFrozenFile) continue;
      const native::FileName name{native::Role::kData, rank.rank, manifest->attempt, file.number};
      originals.files.push_back({name, folder, file, file.linked && manifest->attempt.job == job});
    }
  }
}

// Drops the newest steps if they are not finite, so that the two copies are kept for finite ones.
void drop_non_finite(Store& store, std::vector<native::StepFolder>& steps) {
  constexpr size_t kMostLooks = 32;
  for (size_t left = steps.size(); left > 0 && steps.size() - left < kMostLooks; --left) {
    const auto manifest = native::find_manifest(store, steps[left - 1].path);
    if (!manifest || manifest->non_finite.empty()) return steps.resize(left);
  }
}

Originals find_originals(Store& store, const SaveAttempt& target, const Retention& retention,
                         bool rescued) {
  std::vector<native::StepFolder> steps = native::list_steps(store, target.run);
  // A node-local folder gets the manifest of the step before only later.
  std::erase_if(steps, [&](const native::StepFolder& step) {
    return step.is_link || step.superseded ||
           (!step.committed && (!target.node_local || step.step >= target.step));
  });
  Originals originals;
  // The copies take turns, so the two newest steps have both.
  for (const native::StepFolder& step : steps | std::views::reverse | std::views::take(2))
    add_originals(store, step.path, target.attempt.job, originals);
  std::erase_if(steps, [&](const native::StepFolder& step) { return step.step >= target.step; });
  drop_non_finite(store, steps);
  if (const native::StepFolder* other = surest_to_stay(store, steps, retention, rescued)) {
    originals.other_folder = other->path;
    originals.others = native::list_files(store, other->path);
  }
  return originals;
}

// Whether the step that will stay has this very file.
bool is_in_kept_step(Store& store, const Originals& originals, const Original& original,
                     const FileStatus& status) {
  if (original.folder == originals.other_folder) return true;
  return std::ranges::any_of(originals.others, [&](const native::FileName& name) {
    if (name.role != native::Role::kData || name.rank != original.name.rank ||
        name.number < kFirstFrozenFile)
      return false;
    const auto other = store.status(name.in(originals.other_folder));
    return other && other->inode == status.inode;
  });
}

bool has_content(const ReadFile& file, std::span<const std::byte> content, const IoOptions& io) {
  constexpr size_t kStride = kMiB;
  constexpr size_t kMostCached = 64 * kMiB;
  std::vector<std::byte> buffer(kStride);
  for (size_t at = 0; at < content.size(); at += kStride) {
    const size_t count = std::min(kStride, content.size() - at);
    file.read(static_cast<int64_t>(at), std::span(buffer).first(count));
    if (std::memcmp(buffer.data(), content.data() + at, count) != 0) return false;
    if (const size_t end = at + count; end % kMostCached == 0 || end == content.size())
      file.uncache(static_cast<int64_t>(end));
    io.advance(static_cast<int64_t>(count));
  }
  return true;
}

// The link comes first, so that what is compared cannot be taken away by retention.
bool link_to(Store& store, const Originals& originals, const Original& original,
             const std::string& path, std::span<const std::byte> content, const IoOptions& io) {
  const std::string source = original.name.in(original.folder);
  bool is_same = false;
  ignore_errors([&] {
    const RetryScope briefly(Seconds(1));  // The file can as well be written.
    const auto status = store.status(source);
    if (!status || status->is_link || status->size != std::ssize(content) ||
        is_in_kept_step(store, originals, original, *status))
      return;
    is_same = store.link(source, path) &&
              (original.is_checked || has_content(*store.open(path), content, io));
  });
  if (!is_same) store.remove(path);
  return is_same;
}

}  // namespace

native::Linker linker_for(Store& store, const SaveAttempt& target, const Retention& retention,
                          bool rescued, const IoOptions& io) {
  if (is_url(target.run)) return {};  // An object store has no links.
  return [&, rescued, known = std::optional<Originals>()](
             const std::string& path, std::span<const std::byte> content, uint64_t digest) mutable {
    if (!known) {
      const RetryScope briefly(Seconds(1));
      known.emplace();
      ignore_errors([&] { known = find_originals(store, target, retention, rescued); });
    }
    return std::ranges::any_of(known->files, [&](const Original& one) {
      return one.record.digest == digest && one.record.size == std::ssize(content) &&
             link_to(store, *known, one, path, content, io);
    });
  };
}

}  // namespace shardkeep
